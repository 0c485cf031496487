//! The index, in SQLite: which records there are, which need which, where a prompt could go on from, and what is oldest.
//!
//! A page needs the page before it, a paged checkpoint its last full page, and a manifest its slot and checkpoints. Only a
//! record that nothing needs has a time of use. When it goes, it takes along all that only it needed.

use rusqlite::types::{Assign, FromSql, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension, Row, ToSql, params};
use sublet_scheduler::Place;

use crate::key::{BLOCK, Key, Prefixes};
use crate::manifest::{landmark, landmark_number};
use crate::{Error, Result};

const SCHEMA: &str = "
    CREATE TABLE records (
        id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, size INTEGER NOT NULL, start INTEGER NOT NULL,
        length INTEGER NOT NULL, prefix BLOB NOT NULL, used INTEGER, stem_length INTEGER, stem BLOB
    );
    CREATE INDEX records_by_use ON records (used, length) WHERE used IS NOT NULL;
    CREATE TABLE needs (needed INTEGER, record INTEGER, PRIMARY KEY (needed, record)) WITHOUT ROWID;
    CREATE INDEX needs_by_record ON needs (record);
    CREATE TABLE points (
        block BLOB NOT NULL, length INTEGER NOT NULL, prefix BLOB NOT NULL, landmark INTEGER NOT NULL,
        record INTEGER NOT NULL
    );
    CREATE INDEX points_by_block ON points (block);
    CREATE INDEX points_by_record ON points (record);
    CREATE TABLE files (stamp TEXT PRIMARY KEY, hash BLOB NOT NULL);
    CREATE TABLE total (size INTEGER NOT NULL);
    INSERT INTO total VALUES (0);
    CREATE TRIGGER added AFTER INSERT ON records BEGIN UPDATE total SET size = size + new.size; END;
    CREATE TRIGGER removed AFTER DELETE ON records BEGIN
        UPDATE total SET size = size - old.size;
        DELETE FROM points WHERE record = old.id;
    END;
    PRAGMA user_version = 1;
";

/// Where a record lies.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    pub key: Key,
    /// In memory: its first byte.
    pub start: u64,
    /// The room that it takes.
    pub size: u64,
}

/// What the index knows of a record, beside its spot.
pub struct Entry {
    /// The cells that it stands for.
    pub length: usize,
    pub needs: Vec<Key>,
    /// Where a prompt can go on from with it.
    pub points: Vec<Place>,
}

/// A record that a prompt can go on from.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub place: Place,
    pub record: Key,
}

impl ToSql for Key {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        self.0.to_sql(assign)
    }
}

impl FromSql for Key {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        FromSql::column_result(value).map(Self)
    }
}

fn spot(row: &Row<'_>) -> rusqlite::Result<Spot> {
    Ok(Spot { key: row.get(0)?, start: row.get(1)?, size: row.get(2)? })
}

/// The queries, within one transaction.
pub struct Index<'a>(pub &'a Connection);

impl Index<'_> {
    pub fn exists(&self) -> Result<bool> {
        Ok(self.0.pragma_query_value(None, "user_version", |row| row.get::<_, i64>(0))? != 0)
    }

    pub fn create(&self) -> Result<()> {
        Ok(self.0.execute_batch(SCHEMA)?)
    }

    /// Reads all of it.
    pub fn check(&self) -> Result<()> {
        let query = "SELECT (SELECT * FROM pragma_integrity_check(1)) = 'ok'
                     AND (SELECT size FROM total) = (SELECT coalesce(sum(size), 0) FROM records)";
        if self.0.query_row(query, [], |row| row.get(0))? { Ok(()) } else { Err(Error::Contradiction) }
    }

    pub fn total(&self) -> Result<u64> {
        Ok(self.0.query_row("SELECT size FROM total", [], |row| row.get(0))?)
    }

    /// A time after that of every use so far.
    pub fn now(&self) -> Result<i64> {
        let query = "SELECT coalesce(max(used), 0) FROM records WHERE used IS NOT NULL";
        Ok(self.0.query_row(query, [], |row| row.get::<_, i64>(0))?.saturating_add(1))
    }

    pub fn spot(&self, key: Key) -> Result<Option<Spot>> {
        Ok(self.spots([key])?.pop())
    }

    /// Those of the records with these keys, up to the first that is missing.
    pub fn spots(&self, keys: impl IntoIterator<Item = Key>) -> Result<Vec<Spot>> {
        let mut query = self.0.prepare("SELECT key, start, size FROM records WHERE key = ?")?;
        let spots = keys.into_iter().map_while(|key| query.query_row([key], spot).optional().transpose());
        Ok(spots.collect::<rusqlite::Result<_>>()?)
    }

    pub fn keys(&self) -> Result<Vec<Key>> {
        let mut query = self.0.prepare("SELECT key FROM records")?;
        Ok(query.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?)
    }

    /// The furthest point of a prompt between `least` and `most` cells. Of several records, the shortest.
    pub fn find(&self, prompt: &Prefixes<'_>, least: usize, most: usize) -> Result<Option<Point>> {
        let mut query = self.0.prepare(
            "SELECT points.length, points.prefix, landmark, key FROM points JOIN records ON id = record
             WHERE block = ? ORDER BY points.length DESC, records.length",
        )?;
        for block in (least / BLOCK..=most / BLOCK).rev() {
            let mut rows = query.query([prompt.block(block * BLOCK)])?;
            while let Some(row) = rows.next()? {
                let length = row.get(0)?;
                if (least..=most).contains(&length) && prompt.has(length, row.get(1)?) {
                    let place = Place { length, landmark: landmark(row.get(2)?) };
                    return Ok(Some(Point { place, record: row.get(3)? }));
                }
            }
        }
        Ok(None)
    }

    pub fn add(&self, spot: Spot, entry: &Entry, prefixes: &Prefixes<'_>, now: i64) -> Result<()> {
        self.0.execute(
            "INSERT INTO records (key, size, start, length, prefix, used) VALUES (?, ?, ?, ?, ?, ?)",
            params![spot.key, spot.size, spot.start, entry.length, prefixes.at(entry.length), now],
        )?;
        let id = self.0.last_insert_rowid();
        for needed in &entry.needs {
            let claim = "UPDATE records SET used = NULL WHERE key = ? RETURNING id";
            let needed: i64 = self.0.query_row(claim, [needed], |row| row.get(0)).optional()?.ok_or(Error::Gone)?;
            self.0.execute("INSERT OR IGNORE INTO needs VALUES (?, ?)", [needed, id])?;
        }
        let mut point = self.0.prepare("INSERT INTO points VALUES (?, ?, ?, ?, ?)")?;
        for &Place { length, landmark } in &entry.points {
            point.execute(params![
                prefixes.block(length),
                length,
                prefixes.at(length),
                landmark_number(landmark),
                id
            ])?;
        }
        Ok(())
    }

    /// Notes a use, and says whether the record is there.
    pub fn touch(&self, key: Key, now: i64) -> Result<bool> {
        let touch = "UPDATE records SET used = iif(used IS NULL, NULL, ?) WHERE key = ?";
        Ok(self.0.execute(touch, params![now, key])? > 0)
    }

    /// A conversation that begins with the stem is a later stage of the one that has written this record.
    pub fn set_stem(&self, key: Key, stem: Option<(usize, Key)>) -> Result<()> {
        let (length, stem) = stem.unzip();
        self.0.execute("UPDATE records SET stem_length = ?, stem = ? WHERE key = ?", params![length, stem, key])?;
        Ok(())
    }

    /// Of the records that nothing needs, those whose stem a conversation begins with.
    pub fn earlier_stages(&self, conversation: &Prefixes<'_>) -> Result<Vec<Key>> {
        self.matching("SELECT key, stem_length, stem FROM records WHERE used >= 0 AND stem IS NOT NULL", conversation)
    }

    /// Of the records that nothing needs, those whose cells a conversation begins with.
    pub fn prefixes_of(&self, conversation: &Prefixes<'_>) -> Result<Vec<Key>> {
        self.matching("SELECT key, length, prefix FROM records WHERE used >= 0", conversation)
    }

    fn matching(&self, query: &str, conversation: &Prefixes<'_>) -> Result<Vec<Key>> {
        let matches = |row: &Row<'_>| conversation.has(row.get(1)?, row.get(2)?).then(|| row.get(0)).transpose();
        let mut query = self.0.prepare(query)?;
        Ok(query.query_map([], matches)?.filter_map(|row| row.transpose()).collect::<rusqlite::Result<_>>()?)
    }

    /// Removes what was last used before `now`, the oldest first, until the total is within `limit`.
    pub fn evict(&self, limit: u64, now: i64) -> Result<Vec<Spot>> {
        let mut gone = Vec::new();
        while self.total()? > limit {
            let oldest = "SELECT key FROM records WHERE used < ? ORDER BY used, length LIMIT 1";
            let Some(key) = self.0.query_row(oldest, [now], |row| row.get(0)).optional()? else { break };
            match self.remove([key])? {
                // Only a damaged table lists a row that it cannot find.
                removed if removed.is_empty() => return Err(Error::Contradiction),
                removed => gone.extend(removed),
            }
        }
        Ok(gone)
    }

    /// Removes records, all that needs them, and all that only those needed.
    pub fn remove(&self, keys: impl IntoIterator<Item = Key>) -> Result<Vec<Spot>> {
        let mut find = self.0.prepare("SELECT id FROM records WHERE key = ?")?;
        let mut delete = self.0.prepare("DELETE FROM records WHERE id = ? RETURNING key, start, size")?;
        let mut above = self.0.prepare("DELETE FROM needs WHERE needed = ? RETURNING record")?;
        let mut below = self.0.prepare("DELETE FROM needs WHERE record = ? RETURNING needed")?;
        let mut is_needed = self.0.prepare("SELECT 1 FROM needs WHERE needed = ?")?;
        let number = |row: &Row<'_>| row.get::<_, i64>(0);
        let ids = keys.into_iter().filter_map(|key| find.query_row([key], number).optional().transpose());
        let (mut doomed, mut gone) = (ids.collect::<rusqlite::Result<Vec<_>>>()?, Vec::new());
        while let Some(id) = doomed.pop() {
            gone.extend(delete.query_row([id], spot).optional()?);
            doomed.extend(above.query_map([id], number)?.collect::<rusqlite::Result<Vec<_>>>()?);
            for needed in below.query_map([id], number)?.collect::<rusqlite::Result<Vec<_>>>()? {
                doomed.extend((!is_needed.exists([needed])?).then_some(needed));
            }
        }
        Ok(gone)
    }

    pub fn file_hash(&self, stamp: &str) -> Result<Option<Key>> {
        Ok(self.0.query_row("SELECT hash FROM files WHERE stamp = ?", [stamp], |row| row.get(0)).optional()?)
    }

    pub fn set_file_hash(&self, stamp: &str, hash: Key) -> Result<()> {
        self.0.execute("INSERT OR REPLACE INTO files VALUES (?, ?)", params![stamp, hash])?;
        Ok(())
    }
}
