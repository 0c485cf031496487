//! Runs a chat template as Hugging Face's `transformers` does, for which templates are written.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior, Value};

use super::{clock, python};

const NAME: &str = "template";

pub struct Jinja(Environment<'static>);

/// Why a rendering failed.
pub enum Fault {
    /// The template does not take what it was given, for this reason.
    Refused(String),
    OutOfFuel,
}

impl Jinja {
    /// Compiles `source`. A fault names its line.
    pub fn new(source: &str) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(|error| error.to_string())?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        // As in llama.cpp, a missing field's own fields are missing too, and no error.
        environment.set_undefined_behavior(UndefinedBehavior::Chainable);
        environment.set_debug(false);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: &str| clock::now(format));
        environment.add_function("new_list", python::List::empty);
        environment.add_filter("tojson", |value: &Value, options: Kwargs| python::dumps(value, &options));
        environment.add_filter("from_json", |text: &str| python::loads(text));
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map | ValueKind::String)
        });
        environment.add_template_owned(NAME, standard(source)).map_err(|error| {
            let number = error.line().unwrap_or(1);
            let line = source.lines().nth(number - 1).unwrap_or_default();
            let hint = if line.contains('\u{a0}') { ", perhaps for the no-break space (U+00A0) there" } else { "" };
            format!("the chat template cannot be read at line {number}: {}{hint}", cause(&error))
        })?;
        Ok(Self(environment))
    }

    /// The text for `variables`, within `fuel` instructions. It stops soon after the caller `has_left`.
    pub fn render(&self, variables: Value, fuel: u64, has_left: &AtomicBool) -> Result<String, Fault> {
        let fault = |error: Error| match error.kind() {
            ErrorKind::OutOfFuel => Fault::OutOfFuel,
            _ => Fault::Refused(cause(&error)),
        };
        let (mut environment, mut output) = (self.0.clone(), Output { text: Vec::new(), has_left });
        environment.set_fuel(Some(fuel));
        environment.get_template(NAME).map_err(fault)?.render_captured_to(variables, &mut output).map_err(fault)?;
        String::from_utf8(output.text).map_err(|error| Fault::Refused(error.to_string()))
    }
}

/// `source` without what MiniJinja lacks: the blocks that mark a reply for training, and lists that change.
fn standard(source: &str) -> String {
    let mut source = source.to_owned();
    for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
        for open in ["{% ", "{%- "] {
            for close in [" %}", " -%}"] {
                source = source.replace(&format!("{open}{tag}{close}"), &format!("{open}{plain}{close}"));
            }
        }
    }
    if source.contains(".append(") {
        source.replace("= []", "= new_list()").replace("=[]", "=new_list()")
    } else {
        source
    }
}

fn cause(error: &Error) -> String {
    error.detail().map_or_else(|| error.kind().to_string(), str::to_owned)
}

struct Output<'a> {
    text: Vec<u8>,
    has_left: &'a AtomicBool,
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.has_left.load(Ordering::Relaxed) {
            return Err(std::io::ErrorKind::BrokenPipe.into());
        }
        self.text.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
