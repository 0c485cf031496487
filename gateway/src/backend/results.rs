//! The order of tools' results. Clients pair them with their calls by id, but most templates print no ids, so a model
//! can pair them only by place.

use std::collections::HashMap;
use std::mem::take;

use sublet_domain::{Message, Part, Role, ToolCall};

const MISSING: &str = "[This call has no result.]";

/// Puts the results that follow each assistant's message right after it, in the order of its calls.
pub fn order(messages: &mut Vec<Message>) {
    let mut rest = with_whole_turns(take(messages)).into_iter().peekable();
    while let Some(message) = rest.next() {
        let mut after = Vec::new();
        if !message.tool_calls.is_empty() {
            after.extend(std::iter::from_fn(|| rest.next_if(|next| next.role != Role::Assistant)));
            after = arranged(&message.tool_calls, after);
        }
        messages.push(message);
        messages.append(&mut after);
    }
}

/// Anthropic's API takes neighbouring messages of the assistant for one. So from the first of them that has a call,
/// those before a result are joined.
fn with_whole_turns(messages: Vec<Message>) -> Vec<Message> {
    let (mut joined, mut first_call) = (Vec::<Message>::new(), None);
    for message in messages {
        if message.role == Role::Assistant {
            first_call = first_call.or((!message.tool_calls.is_empty()).then_some(joined.len()));
        } else if let Some(first) = first_call.take().filter(|_| message.role == Role::Tool) {
            for more in joined.split_off(first + 1) {
                joined[first].reasoning += &more.reasoning;
                joined[first].content.extend(more.content);
                joined[first].tool_calls.extend(more.tool_calls);
            }
        }
        joined.push(message);
    }
    joined
}

fn arranged(calls: &[ToolCall], after: Vec<Message>) -> Vec<Message> {
    let places: HashMap<_, _> = calls.iter().enumerate().map(|(place, call)| (call.id.as_str(), place)).collect();
    let lacks_id = |message: &Message| message.role == Role::Tool && message.tool_call_id.is_empty();
    // Without ids that tell them apart, the client's order is all that there is to go by.
    if places.len() < calls.len() || after.iter().any(lacks_id) {
        return after;
    }
    let (mut results, mut others) = (vec![None; calls.len()], Vec::new());
    for message in after {
        match places.get(message.tool_call_id.as_str()) {
            Some(&place) if message.role == Role::Tool && results[place].is_none() => results[place] = Some(message),
            _ => others.push(message),
        }
    }
    // A gap would give each later result to the wrong call.
    let answered = results.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let results = results.into_iter().zip(calls).take(answered);
    results.map(|(result, call)| result.unwrap_or_else(|| missing(call))).chain(others).collect()
}

fn missing(call: &ToolCall) -> Message {
    let content = vec![Part::Text(MISSING.into())];
    Message { role: Role::Tool, content, tool_call_id: call.id.clone(), ..Message::default() }
}
