//! What the model is shown of a document.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sublet_domain::Error;
use sublet_proto::v1;

use super::Backend;
use super::omissions::Piece;
use crate::{limits, memory};

impl Backend {
    /// Below `heading`, each page's number, its picture if the model has vision, and its text.
    pub(super) async fn show_pdf(&self, file: Bytes, heading: &str, may_omit: bool) -> Result<Vec<Piece>, Error> {
        let sees = self.encoder.is_some() && self.model().await?.vision;
        let pages = self.pdfs.pages(file, sees, may_omit).await?;
        memory::charge(pages.iter().map(|page| page.size()).sum())?;
        let files = Vec::from_iter(pages.iter().filter_map(|page| page.picture.clone()));
        let pictures =
            stream::iter(files).map(|file| self.show_medium(v1::PrepareRequest { data: file, ..Default::default() }));
        let mut pictures = pictures.buffered(limits::PICTURES_AT_ONCE).try_collect::<Vec<_>>().await?.into_iter();

        let (mut pieces, mut text) = (Vec::new(), format!("\n{heading}"));
        for (index, page) in pages.iter().enumerate() {
            text += &format!("[Page {} of {}]\n", index + 1, pages.len());
            if let Some(picture) = pictures.next() {
                pieces.push(Piece::Text(std::mem::replace(&mut text, "\n".into())));
                pieces.extend(picture);
            }
            if !page.text.is_empty() {
                text.extend([&page.text, "\n"]);
            }
        }
        pieces.push(Piece::Text(text));
        Ok(pieces)
    }
}
