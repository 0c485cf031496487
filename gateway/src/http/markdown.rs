//! Markdown as HTML for the web page. Whatever the text, the HTML runs nothing and loads nothing.

use axum::Json;
use bytes::Bytes;
use pulldown_cmark::{CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd, html};
use serde_json::{Value, json};
use sublet_domain::Error;

use super::{Answer, body};
use crate::limits;

const SCHEMES: [&str; 3] = ["http://", "https://", "mailto:"];

pub async fn render(body: Bytes) -> Answer<Json<Value>> {
    let text: String = body::read(body, |request| request.get("text")).await?;
    if text.len() > limits::MARKDOWN_BYTES {
        let limit = limits::MARKDOWN_BYTES >> 20;
        return Err(Error::Invalid(format!("the text is longer than the limit of {limit} MiB")).into());
    }
    let html = tokio::task::spawn_blocking(move || to_html(&text)).await;
    Ok(Json(json!({ "html": html.map_err(|_| Error::Internal("rendering failed".into()))? })))
}

/// HTML in the text stays text, and an image becomes a link to it.
fn to_html(text: &str) -> String {
    // For each open link or image, whether it is kept as a link.
    let mut kept = Vec::new();
    let events = Parser::new_ext(text, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH);
    let events = events.filter_map(|event| match event {
        Event::Html(text) | Event::InlineHtml(text) => Some(Event::Text(text)),
        // A block's language would become a class.
        Event::Start(Tag::HtmlBlock | Tag::CodeBlock(_)) => Some(Event::Start(Tag::CodeBlock(CodeBlockKind::Indented))),
        Event::End(TagEnd::HtmlBlock) => Some(Event::End(TagEnd::CodeBlock)),
        Event::Start(Tag::Link { link_type, dest_url, title, id } | Tag::Image { link_type, dest_url, title, id }) => {
            let is_kept = link_type == LinkType::Email || SCHEMES.iter().any(|scheme| dest_url.starts_with(scheme));
            kept.push(is_kept);
            is_kept.then_some(Event::Start(Tag::Link { link_type, dest_url, title, id }))
        }
        Event::End(TagEnd::Link | TagEnd::Image) => kept.pop()?.then_some(Event::End(TagEnd::Link)),
        Event::SoftBreak => Some(Event::HardBreak),
        event => Some(event),
    });
    let mut html = String::new();
    html::push_html(&mut html, events);
    // The page's policy bars inline styles.
    html.replace("<th style=\"text-align: ", "<th align=\"").replace("<td style=\"text-align: ", "<td align=\"")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TAGS: &str =
        "p h1 h2 h3 h4 h5 h6 blockquote pre code ul ol li em strong del a br hr table thead tbody tr th td";
    const PIECES: &str = "<script>~<img src=x>~<b~<!--~>~\"~[~![~]~](~)~(javascript:x)~(https://a.example/\"x)~<data:x>~\
                          [a]: ~a~ ~\n~\n\n~```~`~*~# ~- ~1. ~|a|b|\n|:-|-:|\n~|~&lt;";

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_text_gives_a_tag_or_an_address_that_acts(
            pieces in prop::collection::vec(prop::sample::select(PIECES.split('~').collect::<Vec<_>>()), 0..30),
        ) {
            let html = to_html(&pieces.concat());
            for rest in html.split('<').skip(1) {
                let tag = rest.split_once('>').unwrap().0.trim_matches(['/', ' ']);
                let (name, attributes) = tag.split_once(' ').unwrap_or((tag, ""));
                prop_assert!(TAGS.split(' ').any(|known| known == name), "{}", html);
                let parts: Vec<_> = attributes.split('"').collect();
                for &[name, value] in parts.as_chunks::<2>().0 {
                    let is_link = name == "href=" && SCHEMES.iter().any(|scheme| value.starts_with(scheme));
                    prop_assert!(is_link || [" title=", "align=", "start="].contains(&name), "{}", html);
                }
            }
        }
    }
}
