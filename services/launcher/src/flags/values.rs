//! The kinds of value that flags take.

use std::str::FromStr;

use clap::Arg;

/// A value that the server may be left to choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Auto<T>(pub Option<T>);

/// Makes a flag a switch: `--name`, `--no-name` or `--name=off`.
pub(super) trait Switch {
    fn switch(self, default: &'static str) -> Self;
}

impl Switch for Arg {
    fn switch(self, default: &'static str) -> Self {
        self.action(clap::ArgAction::Set)
            .value_name("on|off")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("on")
            .default_value(default)
            .required(false)
            .value_parser(on_off)
    }
}

pub fn on_off(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "true" | "1" | "enabled" => Ok(true),
        "off" | "false" | "0" | "disabled" => Ok(false),
        _ => Err("expected on or off".to_owned()),
    }
}

pub(super) fn on_off_auto(text: &str) -> Result<Auto<bool>, String> {
    if text.eq_ignore_ascii_case("auto") || text == "-1" {
        return Ok(Auto(None));
    }
    on_off(text).map(|value| Auto(Some(value))).map_err(|_| "expected on, off or auto".to_owned())
}

/// A count from 1 to `MOST`. llama-server writes "choose for me" as 0 for some flags and as -1 for others.
pub(super) fn count<const MOST: u32>(text: &str) -> Result<Auto<u32>, String> {
    match text {
        "auto" | "0" | "-1" => Ok(Auto(None)),
        _ => match text.parse() {
            Ok(count) if (1..=MOST).contains(&count) => Ok(Auto(Some(count))),
            _ => Err(format!("expected a whole number from 1 to {MOST}, or auto")),
        },
    }
}

/// A limit for which zero means zero, and a negative number none.
pub(super) fn limit(text: &str) -> Result<Auto<u32>, String> {
    let number = i32::from_str(text).map_err(|_| "expected a whole number, or -1 for no limit")?;
    Ok(Auto(u32::try_from(number).ok()))
}

pub(super) fn finite(text: &str) -> Result<f32, String> {
    text.parse().ok().filter(|number: &f32| number.is_finite()).ok_or_else(|| "expected a number".to_owned())
}
