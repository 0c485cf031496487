//! Cuts a stream of bytes into server-sent events.

use std::mem;

/// Holds the unfinished line and event between reads.
#[derive(Default)]
pub struct EventReader {
    line: Vec<u8>,
    data: Option<Vec<u8>>,
    after_return: bool,
}

impl EventReader {
    /// The data of the events that these bytes complete.
    pub fn read(&mut self, bytes: &[u8]) -> Vec<Vec<u8>> {
        let mut events = Vec::new();
        for &byte in bytes {
            let after_return = mem::replace(&mut self.after_return, byte == b'\r');
            match byte {
                b'\n' if after_return => {}
                b'\n' | b'\r' => events.extend(self.end_line()),
                _ => self.line.push(byte),
            }
        }
        events
    }

    /// The bytes held for an event that has not ended.
    pub fn pending(&self) -> usize {
        self.line.len() + self.data.as_ref().map_or(0, Vec::len)
    }

    fn end_line(&mut self) -> Option<Vec<u8>> {
        let line = mem::take(&mut self.line);
        if line.is_empty() {
            return self.data.take();
        }
        let value = line.strip_prefix(b"data:")?;
        if let Some(data) = &mut self.data {
            data.push(b'\n');
        }
        self.data.get_or_insert_default().extend(value.strip_prefix(b" ").unwrap_or(value));
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_event_waits_for_its_blank_line() {
        let mut reader = EventReader::default();
        assert!(reader.read(b"data:one\n").is_empty());
        assert_eq!(reader.pending(), 3);
        assert_eq!(reader.read(b"\n"), [b"one"]);
        assert_eq!(reader.pending(), 0);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn events_survive_any_cuts_line_ends_and_comments(
            events in prop::collection::vec("[a-z: é猫\n]{0,12}", 0..6),
            end in prop::sample::select(vec!["\n", "\r\n", "\r"]),
            step in 1..9usize,
        ) {
            let mut stream = String::new();
            for event in &events {
                stream += &format!(": ping{end}{end}event: message{end}");
                stream.extend(event.split('\n').map(|line| format!("data: {line}{end}")));
                stream += end;
            }
            let mut reader = EventReader::default();
            let read: Vec<_> = stream.as_bytes().chunks(step).flat_map(|bytes| reader.read(bytes)).collect();
            prop_assert_eq!(read, events.into_iter().map(String::into_bytes).collect::<Vec<_>>());
        }
    }
}
