//! `--encoder` and `--encoder-listen`: an encoder that runs elsewhere, and lends nothing.

use std::fs::File;

use sublet_sockets::Identity;

use crate::Error;
use crate::role::Role;
use crate::settings::Settings;

impl Settings {
    /// Checks these flags against the process's `role`, and points the encoder's socket to where they say.
    pub fn with_remote_encoder(mut self, role: Option<Role>) -> Result<Self, Error> {
        let vision = &self.flags.vision;
        let refuse = |reason: &str| Err(Error::Flags(reason.into()));
        if vision.encoder_listen.is_some() && role != Some(Role::Encoder) {
            return refuse("--encoder-listen is for `sublet encoder`");
        }
        let Some(address) = vision.encoder.clone().filter(|_| role != Some(Role::Plan)) else { return Ok(self) };
        if role == Some(Role::Encoder) {
            return refuse("--encoder takes the place of `sublet encoder`; to share this one, use --encoder-listen");
        }
        self.sockets = self.sockets.with_remote_encoder(address, self.encoder_identity()?);
        Ok(self)
    }

    pub fn has_own_encoder(&self) -> bool {
        self.files.mmproj.is_some() && self.flags.vision.encoder.is_none()
    }

    /// Another mmproj's embeddings could have the right shape and no meaning, so both ends must have the same one.
    pub fn encoder_identity(&self) -> Result<Identity, Error> {
        let vision = &self.flags.vision;
        let (Some(path), Some(mmproj)) = (&vision.encoder_identity, &self.files.mmproj) else {
            return Err(Error::Flags("both ends of a remote encoder need --encoder-identity and --mmproj".into()));
        };
        let mut terms = blake3::Hasher::new();
        File::open(mmproj).and_then(|file| terms.update_reader(file).map(drop)).map_err(|cause| Error::File {
            flag: "--mmproj",
            path: mmproj.clone(),
            cause,
        })?;
        for limit in [vision.image_min_tokens.0, vision.image_max_tokens.0] {
            terms.update(&limit.unwrap_or(0).to_le_bytes());
        }
        Ok(Identity::read(path, &format!("sublet/{}/{}", env!("CARGO_PKG_VERSION"), terms.finalize()))?)
    }
}
