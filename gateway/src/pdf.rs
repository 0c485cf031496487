//! A PDF as the text and the picture of each page, through Poppler. A model without an mmproj has no encoder, so the
//! gateway reads these.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread;

use bytes::Bytes;
use sublet_domain::{Error, MediaId};
use sublet_readers::{Cache, Program, Run, cores};
use tokio::sync::Semaphore;
use tracing::{Instrument, field, info_span};

use crate::limits;

/// Spares every later turn of a chat the reading of its PDFs.
const CACHE: sublet_domain::Bytes = sublet_domain::Bytes::mib(128);
const FILES_AT_ONCE: usize = 2;
const RENDERERS_OF_A_FILE: usize = 4;
/// The pixels of a page's longer side: about 110 to the inch, at which a scan's small print can still be read.
const PAGE_SIDE: &str = "1280";
/// What one program may write.
const OUTPUT_BYTES: u64 = 64 << 20;

pub struct Page {
    pub text: String,
    /// A JPEG file.
    pub picture: Option<Bytes>,
}

type Reading = Result<Arc<[Page]>, Error>;

/// Reads each PDF once.
pub struct Pdfs {
    known: Arc<Cache<Reading>>,
    turns: Arc<Semaphore>,
}

impl Page {
    pub fn size(&self) -> usize {
        self.text.len() + self.picture.as_ref().map_or(0, Bytes::len)
    }
}

impl Pdfs {
    pub fn new() -> Self {
        Self { known: Arc::new(Cache::new(CACHE)), turns: Arc::new(Semaphore::new(FILES_AT_ONCE)) }
    }

    /// A failure can take minutes, so it is not repeated for a file that a note may stand for.
    pub async fn pages(&self, file: Bytes, with_pictures: bool, may_omit: bool) -> Reading {
        let span = info_span!("pdf.read", bytes = file.len() as i64, cached = field::Empty);
        let hashed = file.clone();
        let hash = move || blake3::Hasher::new().update(&[with_pictures.into()]).update(&hashed).finalize();
        let id = MediaId(off_thread(hash).await?.into());
        let recall = || self.known.get(id).filter(|known| may_omit || known.is_ok());
        let known = recall();
        span.record("cached", known.is_some());
        if let Some(reading) = known {
            return reading;
        }
        let turn = Arc::clone(&self.turns).acquire_owned().await;
        if let Some(reading) = recall() {
            return reading;
        }
        let known = Arc::clone(&self.known);
        // The work runs on when its caller leaves, so it holds the turn and keeps its own result.
        let work = move || {
            let _turn = turn;
            let reading = read(&file, page_count(&file)?, with_pictures);
            let size = match &reading {
                Ok(pages) => pages.iter().map(Page::size).sum(),
                Err(Error::Invalid(cause)) => cause.len(),
                Err(_) => return reading,
            };
            known.insert(id, reading.clone(), sublet_domain::Bytes::of(size));
            reading
        };
        off_thread(work).instrument(span).await?
    }
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::Internal("reading the PDF failed".into()))
}

fn read(file: &[u8], count: usize, with_pictures: bool) -> Reading {
    // Beside a picture, columns are best in the order of reading. Without one, only the layout keeps a table's rows.
    let layout = if with_pictures { &[][..] } else { &["-layout"] };
    let text = poppler("pdftotext", &[layout, &["-enc", "UTF-8", "-", "-"]].concat(), file)?;
    let text = String::from_utf8_lossy(&text);
    if !with_pictures && text.trim().is_empty() {
        return Err(Error::Invalid("the PDF has no text, and a scan needs a server started with --mmproj".into()));
    }
    let mut pictures = if with_pictures { pictures(file, count)? } else { Vec::new() }.into_iter();
    let mut texts = text.splitn(count, '\u{c}').map(|text| text.trim_end().to_owned());
    Ok((0..count).map(|_| Page { text: texts.next().unwrap_or_default(), picture: pictures.next() }).collect())
}

/// Poppler would show what is left of some such files, as if it were all.
fn is_cut_short(file: &[u8]) -> bool {
    let last = |word: &[u8]| file.windows(word.len()).rposition(|window| window == word);
    last(b"%%EOF").is_none_or(|end| Some(end) < last(b" obj"))
}

fn page_count(file: &[u8]) -> Result<usize, Error> {
    if is_cut_short(file) {
        return Err(unreadable("it is cut short"));
    }
    let facts = poppler("pdfinfo", &["-"], file).map_err(|error| match error {
        Error::Invalid(cause) if cause.contains("Incorrect password") => unreadable("it needs a password"),
        other => other,
    })?;
    // The title comes first, and may hold any line.
    let count =
        String::from_utf8_lossy(&facts).lines().rev().find_map(|line| line.strip_prefix("Pages:")?.trim().parse().ok());
    match count {
        None | Some(0) => Err(unreadable("it has no pages")),
        Some(count) if count <= limits::PAGES => Ok(count),
        Some(count) => Err(Error::Invalid(format!("the PDF has {count} pages, and the limit is {}", limits::PAGES))),
    }
}

fn pictures(file: &[u8], count: usize) -> Result<Vec<Bytes>, Error> {
    let share = count.div_ceil(cores().min(RENDERERS_OF_A_FILE));
    thread::scope(|scope| {
        let start = |first: usize| scope.spawn(move || render(file, first..=count.min(first + share - 1)));
        let mut pictures = Vec::new();
        for renderer in Vec::from_iter((1..=count).step_by(share).map(start)) {
            pictures.extend(renderer.join().expect("rendering does not panic")?);
        }
        Ok(pictures)
    })
}

fn render(file: &[u8], pages: RangeInclusive<usize>) -> Result<Vec<Bytes>, Error> {
    /// The end of one JPEG file, and the start of the next.
    const SEAM: &[u8] = b"\xff\xd9\xff\xd8";
    let (first, last) = (pages.start().to_string(), pages.end().to_string());
    let form = ["-cropbox", "-scale-to", PAGE_SIDE, "-jpeg", "-jpegopt", "quality=92"];
    let mut rest = Bytes::from(poppler("pdftoppm", &[&form[..], &["-f", &first, "-l", &last, "-"]].concat(), file)?);
    let mut pictures = Vec::new();
    while !rest.is_empty() {
        let seam = rest.windows(SEAM.len()).position(|window| window == SEAM);
        pictures.push(rest.split_to(seam.map_or(rest.len(), |at| at + SEAM.len() / 2)));
    }
    if pictures.len() == pages.count() { Ok(pictures) } else { Err(unreadable("some of its pages are damaged")) }
}

fn poppler(name: &'static str, arguments: &[&str], file: &[u8]) -> Result<Vec<u8>, Error> {
    let program = Program { name, package: "poppler-utils" };
    let output = Run { program, arguments, beside: &[], subject: "the PDF", most: OUTPUT_BYTES }.output(file)?;
    if output.len() as u64 > OUTPUT_BYTES {
        return Err(unreadable(&format!("its pages take more than the limit of {} MiB", OUTPUT_BYTES >> 20)));
    }
    Ok(output)
}

fn unreadable(cause: &str) -> Error {
    Error::Invalid(format!("cannot read the PDF: {cause}"))
}
