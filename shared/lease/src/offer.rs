//! Attaching: the encoder sends a descriptor of its process, and the decoder answers with the arena's.

use sublet_domain::Bytes;

use crate::Lessee;

/// What kind of descriptor will prove the encoder's death. On the socket it is one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Proof {
    /// A pidfd.
    Pidfd,
    /// Its `/proc/self/stat`, where there are no pidfds: gVisor, which many GPU clouds use, and Linux before 5.3.
    StatFile,
}

impl Proof {
    /// The kind that `byte` names.
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Pidfd, Self::StatFile].into_iter().find(|&proof| proof as u8 == byte)
    }
}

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
