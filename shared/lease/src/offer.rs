//! What the decoder sends with the arena's descriptor, in answer to the encoder's pidfd.

use sublet_domain::Bytes;

use crate::Lessee;

/// The terms on which an encoder attaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The name under which it asks for leases.
    pub lessee: Lessee,
    /// The arena's size.
    pub size: Bytes,
    /// Whether the arena is in VRAM.
    pub on_gpu: bool,
}

/// An [`Offer`] on the socket: three little-endian words.
pub type OfferWords = [[u8; 8]; 3];

impl From<Offer> for OfferWords {
    fn from(offer: Offer) -> Self {
        [offer.lessee.0, offer.size.0, offer.on_gpu.into()].map(u64::to_le_bytes)
    }
}

impl From<OfferWords> for Offer {
    fn from(words: OfferWords) -> Self {
        let [lessee, size, on_gpu] = words.map(u64::from_le_bytes);
        Self { lessee: Lessee(lessee), size: Bytes(size), on_gpu: on_gpu != 0 }
    }
}
