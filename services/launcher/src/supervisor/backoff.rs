//! How long to wait before a service is started again.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(30);
/// The longest wait for an encoder that had started well. A picture may have killed it, and one caller's pictures must
/// not keep it from everyone else.
pub(super) const AFTER_A_PICTURE: Duration = Duration::from_secs(1);
/// After serving for this long, earlier deaths are forgotten.
const STEADY: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Backoff {
    last: Duration,
}

impl Backoff {
    /// The wait after a death that ended `served` of healthy running.
    pub fn after(&mut self, served: Duration) -> Duration {
        self.last = if served >= STEADY { FIRST } else { (self.last * 2).clamp(FIRST, LONGEST) };
        self.last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_a_limit_and_a_steady_run_resets_it() {
        let mut backoff = Backoff::default();
        let waits: Vec<_> = (0..9).map(|_| backoff.after(Duration::from_secs(1)).as_millis()).collect();
        assert_eq!(waits, [250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000]);
        assert_eq!(backoff.after(STEADY), FIRST);
    }
}
