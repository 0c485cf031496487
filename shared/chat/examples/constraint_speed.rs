//! Measures what a schema adds to the host's work for each token, and to the preparing of a request.
//!
//! `constraint_speed MODEL TEMPLATE`, where only the model's vocabulary is read. The logits are made up: they favour
//! the next token of a fixed reply, among others that are drawn at random.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use sublet_chat::sampling::{Logits, Shortlist};
use sublet_chat::{ChatConfig, Prompter};
use sublet_domain::{
    Chat, Constraint, Input, Media, Message, ModelInfo, Options, Reasoning, Request, Token, TokenCount, Tool,
};
use sublet_llama::{Backend, DeviceChoice, Model};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SHORTLIST: usize = 80;
const RUNS: usize = 9;

struct Row<'a> {
    best: &'a [(Token, f32)],
    all: &'a mut [f32],
    copy: &'a mut Vec<f32>,
}

impl Logits for Row<'_> {
    fn shortlist(&mut self, _: usize) -> Shortlist<'_> {
        Shortlist { candidates: self.best, floor: 0.0 }
    }

    fn all(&mut self) -> &[f32] {
        self.best.iter().for_each(|&(token, logit)| self.all[token.0 as usize] = logit);
        // A runner has to copy the row from the device.
        self.copy.clear();
        self.copy.extend_from_slice(self.all);
        self.best.iter().for_each(|&(token, _)| self.all[token.0 as usize] = -1.0);
        self.copy
    }
}

/// The least time of several runs to prepare `request`, and to choose a token of `reply`. At every `stray`th token the
/// model would rather write one that no grammar allows.
fn measure(prompter: &Prompter, request: &Request<Media>, reply: &str, stray: usize) -> Result<[Duration; 2]> {
    let (vocabulary, mut dice) = (prompter.vocabulary(), StdRng::seed_from_u64(1));
    let forbidden = vocabulary.tokenize("<|im_start|>", true)?[0];
    let mut rows = Vec::new();
    for (place, token) in vocabulary.tokenize(reply, true)?.into_iter().enumerate() {
        let mut best = vec![(token, 40.0)];
        best.extend((place % stray == stray - 1).then_some((forbidden, 80.0)));
        while best.len() < SHORTLIST {
            let other = Token(dice.random_range(0..vocabulary.size() as i32 / 2));
            best.extend(best.iter().all(|&(known, _)| known != other).then(|| (other, dice.random_range(1.0..10.0))));
        }
        rows.push(best);
    }
    let mut all: Vec<f32> = (0..vocabulary.size()).map(|_| dice.random_range(-10.0..0.0)).collect();
    let (mut least, mut copy) = ([Duration::MAX; 2], Vec::new());
    for _ in 0..RUNS {
        let start = Instant::now();
        let mut sampler = prompter.prepare(request, &AtomicBool::new(false))?.sampler;
        let prepared = start.elapsed();
        for best in &rows {
            if sampler.sample(&mut Row { best, all: &mut all, copy: &mut copy })?.token != best[0].0 {
                return Err("the grammar has barred a token of the reply".into());
            }
        }
        least = [least[0].min(prepared), least[1].min((start.elapsed() - prepared) / rows.len() as u32)];
    }
    Ok(least)
}

fn request(tools: Vec<Tool>, schema: Option<&Value>) -> Request<Media> {
    let reasoning = Reasoning { enabled: Some(false), ..Reasoning::default() };
    let chat = Chat { messages: vec![Message::default()], tools, reasoning, ..Chat::default() };
    let options = Options { constraint: schema.cloned().map(Constraint::JsonSchema), ..Options::default() };
    Request { input: Input::Chat(chat), media: Vec::new(), options }
}

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [model, template] = &words[..] else { return Err("usage: constraint_speed MODEL TEMPLATE".into()) };
    let model = Arc::new(Model::outline(Backend::init(&DeviceChoice::Cpu)?, model)?);
    let config = ChatConfig { chat_template: Some(std::fs::read_to_string(template)?), ..ChatConfig::default() };
    let prompter = Prompter::new(model, config, ModelInfo { context: TokenCount(262_144), ..ModelInfo::default() })?;

    let fields = json!({
        "name": {"type": "string", "maxLength": 80},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d+$"},
        "count": {"type": "integer", "minimum": 0, "maximum": 1000},
        "state": {"enum": ["open", "closed"]},
        "note": {"type": "string"},
    });
    let item = json!({"type": "object", "properties": fields, "required": ["name", "count"]});
    let schema = json!({"type": "array", "items": item});
    let note = "The second coat goes on when the first has dried, which takes about four hours.";
    let record =
        |n| json!({"name": format!("Wall {n}"), "code": format!("NO-{n}"), "count": n, "state": "open", "note": note});
    let records = serde_json::to_string_pretty(&(0..20).map(record).collect::<Value>())?;
    let tool =
        |n| Tool { name: format!("tool{n}"), description: String::new(), parameters: item.clone(), deferred: false };
    let tools: Vec<_> = (0..30).map(tool).collect();
    let mut bounded = tools.clone();
    bounded.iter_mut().for_each(|tool| tool.parameters["properties"]["note"]["maxLength"] = 100_000.into());
    let arguments = [("count", "7"), ("note", &records[..]), ("name", "Wall")];
    let arguments = arguments.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
    let call = format!("<tool_call>\n<function=tool7>\n{arguments}</function>\n</tool_call>");

    println!("| Reply | Preparing | For each token |\n|---|---|---|");
    for (name, request, reply, stray) in [
        ("Free text", request(Vec::new(), None), &records, usize::MAX),
        ("Under a schema", request(Vec::new(), Some(&schema)), &records, usize::MAX),
        ("The same, with 1 token in 50 refused", request(Vec::new(), Some(&schema)), &records, 50),
        ("The same, with every token refused", request(Vec::new(), Some(&schema)), &records, 1),
        ("A call of one of 30 tools", request(tools, None), &call, usize::MAX),
        ("The same, with a `maxLength` of 100,000", request(bounded, None), &call, usize::MAX),
    ] {
        let [prepared, token] = measure(&prompter, &request, reply, stray)?;
        println!("| {name} | {prepared:.1?} | {token:.1?} |");
    }
    Ok(())
}
