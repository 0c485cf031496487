//! Tells the gateway, which serves the metrics, how often each service has been restarted.
//!
//! The launcher writes all counts as one line of JSON to the gateway's standard input, first at once and then at each change.

use std::io;

use sublet_gateway::Restarts;
use tokio::io::AsyncWriteExt;
use tokio::process::ChildStdin;
use tokio::sync::watch;

/// Ends when the gateway or the launcher does.
pub(super) async fn tell(mut gateway: ChildStdin, mut restarts: watch::Receiver<Restarts>) -> Option<()> {
    loop {
        let line = serde_json::to_string(&*restarts.borrow_and_update()).ok()? + "\n";
        gateway.write_all(line.as_bytes()).await.ok()?;
        restarts.changed().await.ok()?;
    }
}

/// The gateway's side.
pub fn hear() -> watch::Receiver<Restarts> {
    let (sender, receiver) = watch::channel(Restarts::new());
    tokio::task::spawn_blocking(move || {
        for restarts in serde_json::Deserializer::from_reader(io::stdin()).into_iter().map_while(Result::ok) {
            sender.send_replace(restarts);
        }
    });
    receiver
}
