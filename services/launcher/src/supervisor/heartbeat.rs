//! The gateway's heartbeat, on its standard output. It has no private socket to be asked on.
//!
//! Each beat shows that its runtime still turns, and says whether it wants the models to sleep. A new gateway wants
//! them awake.

use std::io::Write;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::process::ChildStdout;
use tokio::sync::watch;
use tokio::time::timeout;

const PERIOD: Duration = Duration::from_millis(500);
const AWAKE: u8 = b'\n';
const ASLEEP: u8 = b'z';

/// The gateway's side. A change of its wish is sent at once.
pub async fn beat(wants_sleep: watch::Sender<bool>) {
    let (mut wish, mut out) = (wants_sleep.subscribe(), std::io::stdout());
    while out.write_all(&[if *wish.borrow_and_update() { ASLEEP } else { AWAKE }]).and_then(|()| out.flush()).is_ok() {
        let _ = timeout(PERIOD, wish.changed()).await;
    }
}

/// Writes each beat to `wants_sleep`, until the gateway ends.
pub(super) async fn listen(mut gateway: ChildStdout, wants_sleep: watch::Sender<bool>) {
    while let Ok(beat) = gateway.read_u8().await {
        wants_sleep.send_replace(beat == ASLEEP);
    }
}
