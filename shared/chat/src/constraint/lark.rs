//! Writes shapes as a grammar in llguidance's dialect of Lark.
//!
//! llguidance's own compiler of schemas gets only strings and numbers. It would fix the order of an object's keys, so
//! that a key which the model writes late is lost, and it knows no syntax but JSON.
//!
//! The lexer is greedy and never goes back. So blanks belong to the signs beside them, and a text that has no quotes
//! is one lexeme with the tag that ends it. Where such a text competes with a JSON value, the value stands behind
//! [`FORK`], and the matcher follows both.

use std::collections::HashMap;

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::exponent;
use super::shape::{Array, Kind, Length, Number, Object, Shape, Shapes, Text};
use crate::format::{CallSyntax, Frame, Piece, Tagged, Wrapper};

/// A token that no model writes. The matcher puts it wherever the grammar takes it, and also goes on without it.
pub const FORK: &str = "<fork>";
/// Another, which is only tried. After an argument, the grammar takes it before the [`label`] of each kind of object
/// that the arguments can still be.
pub const PROBE: &str = "<probe>";
/// How many keys of an object a rule's parameter can tell apart.
const BITS: usize = 64;
const PRELUDE: &str = r#"%llguidance {"no_forcing": true, "ignore_once": true}
BLANK: /( |(\r?\n){1,2}[ \t]{0,20})?/
GAP: /[ \t\r\n]{0,8}/
ANY: /(?s:.*)/
OPEN_OBJECT: "{" BLANK
CLOSE_OBJECT: BLANK "}"
OPEN_ARRAY: "[" BLANK
CLOSE_ARRAY: BLANK "]"
COMMA: BLANK "," BLANK
COLON: / ?:/ BLANK
INTEGER: /-?(0|[1-9][0-9]*)/
NUMBER: INTEGER /(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?/
STRING: /"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u([0-9a-cA-Ce-fE-F][0-9a-fA-F]|[dD][0-7]|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F])[0-9a-fA-F]{2})*"/
KEY: /([^"\\\x00-\x1F]|\\["\\bfnrt])*/
UNESCAPED: /[^"\\\x00-\x1F]*/
BARE_KEY: /[^\x00-\x20{}()<,][^\x00-\x1F{}]*/
WORD: /[A-Za-z0-9_-]{1,64}/
"#;

/// Where a grammar forks.
pub struct Forks {
    /// The texts that come right before each fork, and right before each probe.
    pub before_fork: String,
    pub before_probe: String,
    /// The most kinds of object that one tool's arguments have.
    pub objects: usize,
}

/// What stands for the kind of object at `place` after a probe.
pub fn label(place: usize) -> String {
    format!("{place};")
}

/// The grammar of the JSON texts in `shape`.
pub fn of_json(shapes: &Shapes, shape: Shape) -> String {
    let mut lark = Lark { is_unseen: true, ..Lark::new(shapes, None) };
    let start = lark.value(shape);
    lark.finish(&start)
}

/// The grammar of one call of any of `tools`, or of several.
pub fn of_calls(
    shapes: &Shapes,
    tools: &[(String, Shape)],
    syntax: &CallSyntax,
    several: bool,
) -> (String, Option<Forks>) {
    let mut lark = Lark::new(shapes, syntax.tagged.as_ref());
    let (mut firsts, mut nexts) = (Vec::new(), Vec::new());
    for (name, shape) in tools {
        let name = literal(name);
        let arguments = lark.arguments(*shape, &syntax.close);
        let heads: Vec<_> = syntax.heads.iter().map(|head| frame(head, &name)).collect();
        firsts.push(format!("{} {arguments}", lark.terminal(heads.join(" | "))));
        if let Some(next) = syntax.next.as_ref().filter(|_| several) {
            nexts.push(format!("{} {arguments}", lark.terminal(format!("GAP {}", frame(next, &name)))));
        }
    }
    let more = if nexts.is_empty() { String::new() } else { format!("({})*", nexts.join(" | ")) };
    let finish = lark.terminal(format!("(GAP | GAP {} GAP) & /(?s:.+)/", frame(&syntax.finish, "WORD")));
    let forks = lark.before_fork.take().zip(lark.tagged).map(|(before_fork, Tagged { value, .. })| Forks {
        before_fork,
        before_probe: if let Some(Piece::Text(last)) = value.close.pieces().last() { last } else { &value.end[..] }
            .into(),
        objects: tools.iter().map(|&(_, shape)| shapes.objects(shape).count()).max().unwrap_or(0),
    });
    (lark.finish(&format!("({}) {more} {finish}?", firsts.join(" | "))), forks)
}

struct Lark<'a> {
    shapes: &'a Shapes,
    /// The form of a call's arguments, if that is not JSON.
    tagged: Option<&'a Tagged>,
    /// Whether the model is not shown the schema.
    is_unseen: bool,
    text: String,
    /// The name of each definition so far.
    names: HashMap<String, String>,
    values: HashMap<Shape, String>,
    unwritten: Vec<Shape>,
    objects: usize,
    before_fork: Option<String>,
}

/// How the members of an object are written: as values of their own, or as the arguments of a call.
#[derive(Clone, Copy)]
enum Members<'a> {
    Nested,
    /// With all kinds of object that the arguments may be, and the place of this one among them.
    Arguments(&'a Tagged, Shape, usize),
}

impl<'a> Lark<'a> {
    fn new(shapes: &'a Shapes, tagged: Option<&'a Tagged>) -> Self {
        let (names, values) = (HashMap::new(), HashMap::new());
        Self {
            shapes,
            tagged,
            is_unseen: false,
            text: PRELUDE.into(),
            names,
            values,
            unwritten: Vec::new(),
            objects: 0,
            before_fork: None,
        }
    }

    fn finish(mut self, start: &str) -> String {
        while let Some(shape) = self.unwritten.pop() {
            let kinds: Vec<_> = self.shapes[shape].iter().collect();
            let body = self.kinds(&kinds);
            self.text += &format!("v{}: {body}\n", shape.0);
        }
        self.text + &format!("start: {start}\n")
    }

    fn define(&mut self, initial: char, body: String) -> String {
        let (number, text) = (self.names.len(), &mut self.text);
        let name = self.names.entry(format!("{initial}{body}")).or_insert_with(|| {
            *text += &format!("{initial}{number}: {body}\n");
            format!("{initial}{number}")
        });
        name.clone()
    }

    fn terminal(&mut self, body: String) -> String {
        self.define('T', body)
    }

    fn rule(&mut self, body: String) -> String {
        self.define('r', body)
    }

    /// The terminal of a frame. An empty frame needs none.
    fn framed(&mut self, text: &Frame, hole: &str) -> String {
        if text.is_empty() { String::new() } else { self.terminal(frame(text, hole)) }
    }

    fn value(&mut self, shape: Shape) -> String {
        let name = self.values.entry(shape).or_insert_with(|| {
            self.unwritten.push(shape);
            format!("v{}", shape.0)
        });
        name.clone()
    }

    /// What wraps a nested string, if JSON's quotes do not.
    fn quote(&self) -> Option<&'a str> {
        self.tagged?.quote.as_deref()
    }

    fn kinds(&mut self, kinds: &[&Kind]) -> String {
        let (mut alternatives, mut literals, mut quoted) = (Vec::new(), Vec::new(), Vec::new());
        for kind in kinds {
            match kind {
                _ if kind.is_string() && self.quote().is_some() => quoted.push(self.unescaped(kind)),
                Kind::Literal(value) => literals.push(self.spellings(value)),
                Kind::Number(number) => alternatives.push(self.number(&number.near())),
                Kind::Text(text) => alternatives.push(self.string(text)),
                Kind::Array(array) => alternatives.push(self.array(array)),
                Kind::Object(object) => {
                    alternatives.push(format!("OPEN_OBJECT {}", self.members(object, Members::Nested, "CLOSE_OBJECT")));
                }
            }
        }
        if !literals.is_empty() {
            alternatives.push(self.terminal(literals.join(" | ")));
        }
        if let Some(quote) = self.quote().filter(|_| !quoted.is_empty()) {
            alternatives.push(format!("{} {}", literal(quote), self.up_to(&quoted, quote, None)));
        }
        format!("({})", alternatives.join(" | "))
    }

    /// Templates print a null or a boolean as Python does, unless the whole is JSON, and so their models write it.
    fn spellings(&self, value: &Value) -> String {
        match value {
            Value::Null if self.tagged.is_some() => r#""null" | "None""#.into(),
            Value::Bool(true) if self.tagged.is_some() => r#""true" | "True""#.into(),
            Value::Bool(false) if self.tagged.is_some() => r#""false" | "False""#.into(),
            _ => literal(&value.to_string()),
        }
    }

    fn number(&mut self, number: &Number) -> String {
        if number.least.is_none() && number.most.is_none() && number.step.is_none() {
            return if number.integer { "INTEGER" } else { "NUMBER" }.into();
        }
        let mut schema = json!({"type": if number.integer { "integer" } else { "number" }});
        let sides = [(number.least, "minimum", "exclusiveMinimum"), (number.most, "maximum", "exclusiveMaximum")];
        for (bound, inclusive, exclusive) in sides {
            if let Some(bound) = bound {
                schema[if bound.exclusive { exclusive } else { inclusive }] = bound.at.into();
            }
        }
        if let Some(step) = number.step {
            schema["multipleOf"] = step.into();
        }
        let plain = self.scalar(schema);
        if number.integer {
            return plain;
        }
        let scientific = exponent::within(number, self.is_unseen, |body| self.terminal(body));
        [plain].into_iter().chain(scientific).collect::<Vec<_>>().join(" | ")
    }

    fn string(&mut self, text: &Text) -> String {
        if text.is_free() && text.format.is_none() {
            return "STRING".into();
        }
        let mut all: Vec<_> = text.patterns.iter().map(|pattern| json!({"pattern": pattern.source})).collect();
        all.push(json!({"minLength": text.length.least}));
        all.extend(text.length.near().most.map(|most| json!({"maxLength": most})));
        all.extend(text.format.map(|format| json!({"format": format})));
        self.scalar(json!({"type": "string", "allOf": all}))
    }

    fn scalar(&mut self, mut schema: Value) -> String {
        schema["x-guidance"] = json!({"whitespace_flexible": false, "json_allow_general_unicode_escapes": true});
        self.rule(format!("%json {schema}"))
    }

    /// The expression of a scalar that is written as it is, with no quotes or escapes.
    fn unescaped(&self, kind: &Kind) -> String {
        match kind {
            Kind::Literal(Value::String(text)) => literal(text),
            Kind::Literal(value) => self.spellings(value),
            Kind::Text(text) if !text.is_free() => {
                let patterns = text.patterns.iter().map(|pattern| format!(" & {}", regex(&pattern.whole)));
                format!("(/(?s:.{})/{})", repetitions(text.length.near()), patterns.collect::<String>())
            }
            _ => "ANY".into(),
        }
    }

    /// Any of `texts` that does not begin with `short_end`, and then the first `end`.
    ///
    /// The lexer searches each intersection for a member. With `end` inside this one, that search would run through a
    /// text's whole `maxLength`. For the same reason any bytes follow a barred `end`, which settles the matter at once.
    fn up_to(&mut self, texts: &[String], end: &str, short_end: Option<&str>) -> String {
        // After a text that ends in one of these, `end` would be found too early.
        let splits = end.char_indices().skip(1).map(|(at, _)| end.split_at(at));
        let overlaps: Vec<_> = splits.filter(|(_, tail)| end.starts_with(tail)).map(|(head, _)| head).collect();
        // What begins with `end`, less so many bytes at its start.
        let ended = |less: usize| {
            let overlaps = overlaps.iter().map(|head| format!(" | {}", literal(&head[less..])));
            format!(r#"({} (~"")?{})"#, literal(&end[less..]), overlaps.collect::<String>())
        };
        let at_once = short_end.map(|short| format!(" | {}", ended(end.len() - short.len()))).unwrap_or_default();
        self.terminal(format!("(({}) & ~(ANY {}{at_once})) {}", texts.join(" | "), ended(0), literal(end)))
    }

    fn array(&mut self, array: &Array) -> String {
        let Length { least, most } = array.length.near();
        // The first item has no comma, so it is spelled out like those of the prefix.
        let spelled = array.prefix.len().max(1);
        let first_barred = (0..=spelled).find(|&place| self.shapes[array.item(place)].is_empty());
        let most = most.into_iter().chain(first_barred).min();
        let spelled = spelled.min(most.unwrap_or(usize::MAX));
        let mut rest = "CLOSE_ARRAY".to_owned();
        if most != Some(spelled) {
            let more = Length { least: least.saturating_sub(spelled), most: most.map(|most| most - spelled) };
            rest = format!("(COMMA {}){} {rest}", self.value(array.rest), repetitions(more));
        }
        for place in (0..spelled).rev() {
            let comma = if place == 0 { "" } else { "COMMA " };
            let close = if place < least { "" } else { " | CLOSE_ARRAY" };
            let item = self.value(array.item(place));
            rest = self.rule(format!("{comma}{item} {rest}{close}"));
        }
        format!("OPEN_ARRAY {rest}")
    }

    /// The arguments of a call, and the frame that closes it.
    fn arguments(&mut self, shape: Shape, close: &Frame) -> String {
        let (shapes, close) = (self.shapes, self.framed(close, "WORD"));
        let mut alternatives = Vec::new();
        for (place, object) in shapes.objects(shape).enumerate() {
            alternatives.push(match self.tagged {
                Some(tagged) => self.members(object, Members::Arguments(tagged, shape, place), &close),
                None => format!("OPEN_OBJECT {} {close}", self.members(object, Members::Nested, "CLOSE_OBJECT")),
            });
        }
        self.rule(alternatives.join(" | "))
    }

    /// The members of `object` in any order, and then `close`. A rule's parameter has a bit for each key that is taken.
    fn members(&mut self, object: &Object, form: Members<'_>, close: &str) -> String {
        let shapes = self.shapes;
        let separator = match form {
            Members::Nested => "COMMA".into(),
            Members::Arguments(tagged, ..) => self.framed(&tagged.separator, "WORD"),
        };
        let mut listed = Vec::new();
        for property in object.listed.iter().filter(|property| !shapes[property.shape].is_empty()) {
            let key = literal(&self.key(&property.name, form));
            listed.push(self.member(&key, Some(&property.name), property.shape, form));
        }
        let mut unlisted = Vec::new();
        for (bits, &shape) in object.unlisted.iter().enumerate().filter(|(_, shape)| !shapes[**shape].is_empty()) {
            let key = self.unlisted_key(object, bits, form);
            unlisted.push(self.member(&key, None, shape, form));
        }

        // Required keys that get no bit come first, in their order. Optional ones that get none may be repeated.
        let required = object.listed.iter().filter(|property| property.required).count();
        let (ordered, listed) = listed.split_at(required.saturating_sub(BITS));
        let required = required.min(BITS);
        // A rule with a parameter has to use it, even if no key is required.
        let if_complete = if required == 0 { " %if ge(_, 0)".into() } else { format!(" %if is_ones([0:{required}])") };
        self.objects += 1;
        let rest = format!("o{}", self.objects);
        let (mut firsts, mut nexts) = (Vec::new(), vec![format!("{close}{if_complete}")]);
        firsts.extend((required == 0).then(|| close.to_owned()));
        let (tracked, untracked) = listed.split_at(listed.len().min(BITS));
        for (bit, member) in tracked.iter().enumerate() {
            firsts.push(format!("{member} {rest}::{:#x}", 1_u64 << bit));
            nexts.push(format!("{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"));
        }
        let waits = object.unlisted_last && required > 0;
        for (member, waits) in untracked.iter().map(|one| (one, false)).chain(unlisted.iter().map(|one| (one, waits))) {
            firsts.extend((!waits).then(|| format!("{member} {rest}::0x0")));
            nexts.push(format!("{separator} {member} {rest}::_{}", if waits { &if_complete[..] } else { "" }));
        }
        let separator = match form {
            Members::Arguments(tagged, _, place) if tagged.is_untyped() => {
                let probe = format!("{PROBE} {}", literal(&label(place)));
                nexts.push(probe.clone());
                format!("({probe} | {})", if separator.is_empty() { literal("") } else { separator })
            }
            _ => separator,
        };
        if !listed.is_empty() || !unlisted.is_empty() {
            self.text += &format!("{rest}::_ : {}\n", nexts.join(" | "));
        }
        let ordered: String = ordered.iter().map(|member| format!("{member} {separator} ")).collect();
        self.rule(format!("{ordered}({})", firsts.join(" | ")))
    }

    /// `name` as it is written, without the quotes of JSON.
    fn key(&self, name: &str, form: Members<'_>) -> String {
        if matches!(form, Members::Arguments(..)) || self.quote().is_some() {
            return name.into();
        }
        let quoted = Value::from(name).to_string();
        quoted[1..quoted.len() - 1].into()
    }

    /// The keys that are not listed, and that match just the patterns in `bits`.
    fn unlisted_key(&mut self, object: &Object, bits: usize, form: Members<'_>) -> String {
        let without = |end: char| format!("BARE_KEY & ~(ANY {} ANY)", literal(&end.to_string()));
        let mut key = match form {
            Members::Arguments(tagged, ..) => without(tagged.key_end()),
            Members::Nested if self.quote().is_some() => without(':'),
            Members::Nested if object.patterns.is_empty() => "KEY".into(),
            Members::Nested => "UNESCAPED".into(),
        };
        for (bit, pattern) in object.patterns.iter().enumerate() {
            key += &format!(" & {}{}", if bits >> bit & 1 == 1 { "" } else { "~" }, regex(&pattern.whole));
        }
        if !object.listed.is_empty() {
            let names: Vec<_> = object.listed.iter().map(|property| literal(&self.key(&property.name, form))).collect();
            key += &format!(" & ~({})", names.join(" | "));
        }
        self.terminal(key)
    }

    /// A key and its value. `name` is the key, if it is a listed one.
    fn member(&mut self, key: &str, name: Option<&str>, shape: Shape, form: Members<'_>) -> String {
        let body = match (form, self.quote().map(literal)) {
            (Members::Arguments(tagged, all, _), _) => {
                let shapes = self.shapes;
                let takes_text = |object: &Object| match name {
                    Some(name) => has_text(&shapes[object.value(name)]),
                    None => {
                        let listed = object.listed.iter().map(|property| &property.shape);
                        listed.chain(&object.unlisted).any(|&one| has_text(&shapes[one]))
                    }
                };
                let has_rival = shapes.objects(all).count() > 1 && shapes.objects(all).any(takes_text);
                self.argument(key, shape, tagged, has_rival)
            }
            (Members::Nested, Some(quote)) => {
                let key = self.terminal(format!("({key} | {quote} {key} {quote}) \":\" BLANK"));
                format!("{key} {}", self.value(shape))
            }
            (Members::Nested, None) => {
                let key = self.terminal(format!(r#""\"" {key} "\"""#));
                format!("{key} COLON {}", self.value(shape))
            }
        };
        self.rule(body)
    }

    fn argument(&mut self, key: &str, shape: Shape, tagged: &Tagged, has_rival: bool) -> String {
        let kinds = &self.shapes[shape];
        let mut alternatives = Vec::new();
        let is_unescaped = |kind: &&Kind| match kind {
            Kind::Literal(_) if tagged.is_untyped() => true,
            _ => kind.is_string() && tagged.string.is_some(),
        };
        let (texts, mut values): (Vec<_>, Vec<_>) = kinds.iter().partition(is_unescaped);
        let texts: Vec<_> = texts.into_iter().map(|kind| self.unescaped(kind)).collect();
        if tagged.is_untyped() && kinds.iter().any(|kind| matches!(kind, Kind::Text(text) if text.is_free())) {
            // Whatever another value would be written as is a text too, unless a string within it holds the end.
            values.retain(|kind| kind.is_container() && !tagged.value.end.contains('\n'));
        }
        if let Some(string @ Wrapper { open, end, close }) = tagged.string.as_ref().filter(|_| !texts.is_empty()) {
            let mut text = self.up_to(&texts, end, string.short_end());
            let may_be_empty = kinds.iter().any(|kind| kind.contains_scalar(&Value::from("")));
            if let Some(short_end) = string.short_end().filter(|_| may_be_empty) {
                text = self.terminal(format!("{text} | {}", literal(short_end)));
            }
            let (open, close) = (self.framed(open, key), self.framed(close, key));
            alternatives.push(format!("{open} {text} {close}"));
        }
        if !values.is_empty() {
            let Wrapper { open, end, close } = &tagged.value;
            let end = if end.is_empty() { String::new() } else { literal(end) };
            let forks = tagged.is_untyped() && (has_rival || has_text(kinds));
            if let (true, Some(Piece::Text(before))) = (forks, open.pieces().last()) {
                self.before_fork = Some(before.into());
            }
            let fork = if forks && self.before_fork.is_some() { FORK } else { "" };
            let (open, value, close) = (self.framed(open, key), self.kinds(&values), self.framed(close, key));
            alternatives.push(format!("{open} {fork} {value} {end} {close}"));
        }
        alternatives.join(" | ")
    }
}

fn has_text(kinds: &[Kind]) -> bool {
    kinds.iter().any(|kind| matches!(kind, Kind::Text(_)))
}

/// The expression of a frame, with `hole` for its name or key.
fn frame(frame: &Frame, hole: &str) -> String {
    let piece = |piece| match piece {
        Piece::Text(text) => literal(text),
        Piece::Hole => hole.to_owned(),
        Piece::Word => "WORD".to_owned(),
    };
    if frame.is_empty() { literal("") } else { frame.pieces().map(piece).collect::<Vec<_>>().join(" ") }
}

fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

fn regex(source: &str) -> String {
    format!("/{}/", regex_to_lark(source, ""))
}

fn repetitions(Length { least, most }: Length) -> String {
    format!("{{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}
