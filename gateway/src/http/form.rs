//! A body in `multipart/form-data`.

use std::convert::Infallible;

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use serde_json::{Map, Value};
use sublet_domain::Error;

use crate::limits;

/// A form has only text. These fields stay text even if they spell a number or a truth value.
const TEXTS: [&str; 5] = ["prompt", "language", "model", "stop", "grammar"];

#[derive(Default)]
pub struct Form {
    pub file: Option<Bytes>,
    /// The other fields, as JSON would have them.
    pub fields: Map<String, Value>,
}

impl Form {
    /// `None` if the headers announce no form.
    pub async fn read(headers: &HeaderMap, body: Bytes) -> Result<Option<Self>, Error> {
        let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        let Ok(boundary) = multer::parse_boundary(kind) else { return Ok(None) };
        let malformed = |cause: multer::Error| Error::Invalid(format!("the body is not a valid form: {cause}"));
        let mut parts = multer::Multipart::new(futures::stream::iter([Ok::<_, Infallible>(body)]), boundary);
        let mut form = Self::default();
        while let Some((index, field)) = parts.next_field_with_idx().await.map_err(malformed)? {
            if index >= limits::FORM_FIELDS {
                let limit = limits::FORM_FIELDS;
                return Err(Error::Invalid(format!("the form has more fields than the limit of {limit}")));
            }
            let name = field.name().unwrap_or_default().to_owned();
            if name == "file" {
                form.file = Some(field.bytes().await.map_err(malformed)?);
                continue;
            }
            let text = field.text().await.map_err(malformed)?;
            let scalar = text.parse().map(Value::Bool).ok().or_else(|| text.parse().map(Value::Number).ok());
            let value = scalar.filter(|_| !TEXTS.contains(&name.as_str())).unwrap_or(Value::String(text));
            form.fields.insert(name, value);
        }
        Ok(Some(form))
    }
}
