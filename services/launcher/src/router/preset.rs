//! The INI file of `--models-preset`, in llama-server's dialect: a comment begins at any `;` or `#`, and nothing is quoted.

/// The section that applies to every model.
pub const GLOBAL: &str = "*";
/// llama-server's name for the settings before the first heading.
const UNNAMED: &str = "default";

#[derive(Debug, PartialEq, Eq)]
pub struct Section<'a> {
    pub name: &'a str,
    pub settings: Vec<(&'a str, &'a str)>,
}

pub fn parse(text: &str) -> Result<Vec<Section<'_>>, String> {
    let mut sections = Vec::new();
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        let heading = line.strip_prefix('[').and_then(|rest| rest.split_once(']')).map(|(name, _)| name.trim());
        let uncommented = line.split([';', '#']).next().unwrap_or_default();
        match (heading, uncommented.split_once('=').map(|(key, value)| (key.trim(), value.trim()))) {
            (Some(name), _) if !name.is_empty() => sections.push(Section { name, settings: Vec::new() }),
            (None, Some(("version", _))) => {}
            (None, Some(setting)) => match sections.last_mut() {
                Some(Section { settings, .. }) => settings.push(setting),
                None => sections.push(Section { name: UNNAMED, settings: vec![setting] }),
            },
            (None, None) if uncommented.is_empty() => {}
            _ => return Err(format!("line {number} is neither a [model] nor a key = value")),
        }
    }
    Ok(sections)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sections_keep_their_settings_and_lose_their_comments() {
        let text = "version = 1\r\n; c = 1\n[*]\nc=8 # all\n\n [ a/b:Q8_0 ] ; one\nkwargs = {\"a\": \"b=c\"}\n";
        let global = Section { name: "*", settings: vec![("c", "8")] };
        assert_eq!(
            parse(text).unwrap(),
            [global, Section { name: "a/b:Q8_0", settings: vec![("kwargs", r#"{"a": "b=c"}"#)] }]
        );
        assert!(parse("[a]\njinja\n").unwrap_err().starts_with("line 2 "));
    }
}
