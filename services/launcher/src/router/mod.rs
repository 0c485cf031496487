//! Several models behind one gateway, as llama-server's router has them.
//!
//! The gateway runs in this process. Each model has a supervisor of its own, which runs on the main thread.

mod catalog;
mod driver;
mod instance;
mod policy;
mod preset;
mod room;

use std::ffi::OsString;

use catalog::Catalog;
use driver::Driver;
use sublet_gateway::{Config, Switchboard};
use tokio_util::sync::CancellationToken;

use crate::flags::Flags;
use crate::settings::private_sockets;
use crate::{Error, services};

/// Serves until `stop`. The models stay until the gateway has drained its replies. `words` are the user's flags.
pub async fn serve(flags: &Flags, words: &[OsString], stop: CancellationToken) -> Result<(), Error> {
    let catalog = Catalog::read(flags, words)?;
    let refuse = |reason: &str| Err(Error::Flags(reason.into()));
    if catalog.0.is_empty() && !flags.models.names_a_source() {
        return refuse("no model: give --model FILE, -hf USER/REPO or --models-dir FOLDER; see --help");
    }
    if flags.source.mmproj.is_some() || !flags.serving.aliases().is_empty() {
        return refuse("--mmproj and --alias belong to one model: give --model too, or put them in --models-preset");
    }
    if flags.process.single_process {
        return refuse("--single-process serves one model: give --model FILE or -hf USER/REPO");
    }
    tracing::info!("offering {} models: {:?}", catalog.0.len(), Vec::from_iter(catalog.0.keys()));

    let (switchboard, orders) = Switchboard::new(flags.models.models_max, flags.models.models_autoload);
    let config = flags.serving.config(&private_sockets()?, false, false, flags.process.drain())?;
    let drained = CancellationToken::new();
    let front = async {
        let _drained = drained.drop_guard_ref();
        services::gateway(Config { switchboard: Some(switchboard.clone()), ..config }, stop).await
    };
    tokio::join!(front, Driver::new(flags, words, catalog, switchboard.clone()).run(orders, &drained)).0
}
