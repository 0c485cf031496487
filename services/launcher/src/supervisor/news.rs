//! Tells the gateway, which serves health and the metrics, what only the launcher knows.
//!
//! The launcher writes it as one line of JSON to the gateway's standard input, first at once and then at each change.

use std::io;

use sublet_gateway::Supervision;
use tokio::io::AsyncWriteExt;
use tokio::process::ChildStdin;
use tokio::sync::watch;

/// What holds until the launcher has seen every service healthy.
pub(super) fn at_start() -> watch::Sender<Supervision> {
    watch::Sender::new(Supervision { starting: true, ..Supervision::default() })
}

/// Ends when the gateway or the launcher does.
pub(super) async fn tell(mut gateway: ChildStdin, mut news: watch::Receiver<Supervision>) -> Option<()> {
    loop {
        let line = serde_json::to_string(&*news.borrow_and_update()).ok()? + "\n";
        gateway.write_all(line.as_bytes()).await.ok()?;
        news.changed().await.ok()?;
    }
}

/// The gateway's side.
pub fn hear() -> watch::Receiver<Supervision> {
    let sender = at_start();
    let receiver = sender.subscribe();
    tokio::task::spawn_blocking(move || {
        for news in serde_json::Deserializer::from_reader(io::stdin()).into_iter().map_while(Result::ok) {
            sender.send_replace(news);
        }
    });
    receiver
}
