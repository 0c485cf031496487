//! Reads a call's message within the limits that HTTP bodies have, before it is decoded.
//!
//! An empty element takes two bytes on the wire and a hundred or more in memory, so elements are counted too.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::StatusCode;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_types::FileDescriptorSet;
use prost_types::field_descriptor_proto::Type;
use sublet_domain::Error;
use sublet_proto::to_status;
use tonic::{Code, Status};

use super::stall;
use crate::http::{Budget, discard};
use crate::limits;

/// Before each message: whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;
/// prost refuses what is nested deeper.
const DEEPEST: usize = 100;

/// What a field that has a length holds, if that is more than one value.
enum Content {
    Message(String),
    /// The requests have no packed lists of other kinds.
    Varints,
}

/// As much of the service's descriptors as counting needs.
#[derive(Default)]
pub struct Shapes {
    /// The request's type, by the method's path.
    requests: HashMap<String, String>,
    fields: HashMap<String, HashMap<u32, Content>>,
}

pub async fn layer(State((budget, shapes)): State<(Budget, Arc<Shapes>)>, request: Request, next: Next) -> Response {
    let Some(kind) = shapes.requests.get(request.uri().path()).cloned() else { return next.run(request).await };
    let (head, mut body) = request.into_parts();
    let (bytes, share) = match budget.read(&mut body).await {
        Ok(read) => read,
        Err(error) => {
            discard(body);
            let code = if error.code == StatusCode::TOO_MANY_REQUESTS {
                Code::ResourceExhausted
            } else {
                Code::InvalidArgument
            };
            return Status::new(code, error.message).into_http();
        }
    };
    // No value is shorter than a byte.
    if bytes.len() > limits::JSON_VALUES {
        let message = bytes.slice(PREFIX_BYTES..);
        let checked = tokio::task::spawn_blocking(move || shapes.check(&kind, &message, limits::JSON_VALUES)).await;
        if let Err(error) = checked.unwrap_or_else(|_| Err(Error::Internal("reading the message failed".into()))) {
            return to_status(error).into_http();
        }
    }
    let response = share.pay_for(next.run(Request::from_parts(head, bytes.into()))).await;
    // An error is all in the headers, and clients need those to end the stream.
    response.map(|reply| if reply.is_end_stream() { reply } else { stall::watch(reply, budget.stall_time) })
}

impl Shapes {
    pub fn of_inference() -> Self {
        let set = FileDescriptorSet::decode(sublet_proto::INFERENCE_DESCRIPTORS).expect("the build wrote them");
        let mut shapes = Self::default();
        for file in &set.file {
            for service in &file.service {
                let path = |method| format!("/{}.{}/{method}", file.package(), service.name());
                shapes.requests.extend(service.method.iter().map(|call| (path(call.name()), call.input_type().into())));
            }
            for message in &file.message_type {
                let contents = message.field.iter().filter_map(|field| {
                    let content = match field.r#type() {
                        Type::String | Type::Bytes => return None,
                        Type::Message => Content::Message(field.type_name().into()),
                        _ => Content::Varints,
                    };
                    Some((field.number().cast_unsigned(), content))
                });
                shapes.fields.insert(format!(".{}.{}", file.package(), message.name()), contents.collect());
            }
        }
        shapes
    }

    /// Whether this is the path of one of the service's methods.
    pub fn has_method(&self, path: &str) -> bool {
        self.requests.contains_key(path)
    }

    /// Fails unless `message` is well formed and has at most `limit` values.
    fn check(&self, kind: &str, message: &[u8], limit: usize) -> Result<(), Error> {
        let mut left = limit + 1;
        self.count_down(kind, message, &mut left, 0).ok_or_else(|| match left {
            0 => Error::TooLarge(format!("the message has more than {} million values", limit / 1_000_000)),
            _ => Error::Invalid("the message is malformed".into()),
        })
    }

    fn count_down(&self, kind: &str, mut rest: &[u8], left: &mut usize, depth: usize) -> Option<()> {
        let fields = self.fields.get(kind);
        let spend = |left: &mut usize, values: usize| {
            *left = left.saturating_sub(values);
            (*left > 0 && depth <= DEEPEST).then_some(())
        };
        while !rest.is_empty() {
            spend(left, 1)?;
            let (number, wire) = decode_key(&mut rest).ok()?;
            let content = fields.and_then(|fields| fields.get(&number)).filter(|_| wire == WireType::LengthDelimited);
            let Some(content) = content else {
                skip_field(wire, number, &mut rest, DecodeContext::default()).ok()?;
                continue;
            };
            let inside;
            let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
            (inside, rest) = rest.split_at_checked(length)?;
            match content {
                Content::Message(kind) => self.count_down(kind, inside, left, depth + 1)?,
                Content::Varints => spend(left, inside.iter().filter(|byte| byte.is_ascii()).count())?,
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sublet_proto::v1;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn elements_and_token_ids_count_and_what_strings_hold_does_not(
            ids in prop::collection::vec(any::<i32>(), 1..20),
            stop in prop::collection::vec("[x\n\0]{0,40}", 0..20),
        ) {
            let shapes = Shapes::of_inference();
            let options = Some(v1::Options { stop: stop.clone(), ..Default::default() });
            for (method, message, values) in [
                ("Detokenize", v1::DetokenizeRequest { tokens: ids.clone(), ..Default::default() }.encode_to_vec(), 1 + ids.len()),
                ("Chat", v1::ChatRequest { options, ..Default::default() }.encode_to_vec(), 1 + stop.len()),
            ] {
                let kind = &shapes.requests[&format!("/sublet.v1.Inference/{method}")];
                prop_assert_eq!(shapes.check(kind, &message, values), Ok(()));
                prop_assert!(matches!(shapes.check(kind, &message, values - 1), Err(Error::TooLarge(_))));
            }
        }
    }
}
