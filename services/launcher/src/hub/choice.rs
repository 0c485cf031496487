//! Which files of a repository make up a model.

use std::fmt;
use std::str::FromStr;

/// Tried in order when no quantisation is named.
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// How the names begin of GGUF files that accompany a model.
const COMPANIONS: [&str; 5] = ["imatrix", HEAD, "dflash-", "dspark-", "eagle3-"];
const HEAD: &str = "mtp-";

/// `user/repo[:quant]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub repo: String,
    pub quant: Option<String>,
}

impl FromStr for Reference {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (repo, quant) = text.split_once(':').map_or((text, None), |(repo, quant)| (repo, Some(quant)));
        let is_name = |name: &str| {
            name.starts_with(|first| first != '.')
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        if !repo.split_once('/').is_some_and(|(user, name)| is_name(user) && is_name(name)) {
            return Err("expected USER/REPO or USER/REPO:QUANT");
        }
        let quant = quant.filter(|quant| !matches!(*quant, "" | "latest")).map(String::from);
        Ok(Self { repo: repo.to_owned(), quant })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.repo)?;
        self.quant.iter().try_for_each(|quant| write!(out, ":{quant}"))
    }
}

/// The files that could be loaded as a model: whole ones, and first parts.
pub(super) fn models(files: &[String]) -> impl Iterator<Item = &str> {
    let is_model = |file: &&str| {
        let name = base_name(file).to_ascii_lowercase();
        let is_companion = name.contains("mmproj") || COMPANIONS.iter().any(|start| name.starts_with(start));
        name.ends_with(".gguf") && !is_companion && parts(file)[0] == *file
    };
    // A whole model's name may say how its table is stored.
    let files = files.iter().map(String::as_str).filter(is_model);
    let has_others = files.clone().any(|file| !names_table(file));
    files.filter(move |file| !(has_others && names_table(file)))
}

/// The n-gram table for `model`. It stays on disk, and these two are the formats that it is published in.
pub(super) fn table<'a>(files: &'a [String], model: &str) -> Option<&'a str> {
    let rank = |file: &str| ["IQ4_NL", "F8_E4M3"].iter().position(|quant| has_quant(file, quant)).unwrap_or(usize::MAX);
    let tables = companions(files, model, "ple").filter(|file| names_table(file) && !names_table(model));
    tables.min_by_key(|file| (rank(file), bits(file).abs_diff(bits(model))))
}

/// The MTP head for `model`: as in llama.cpp, the nearest to it in bits. One that is called shared has no embeddings.
pub(super) fn head<'a>(files: &'a [String], model: &str) -> Option<&'a str> {
    let heads = companions(files, model, "mtp").filter(|file| base_name(file).to_ascii_lowercase().starts_with(HEAD));
    heads.min_by_key(|file| (words(file).iter().any(|word| word == "shared"), bits(file).abs_diff(bits(model))))
}

/// The whole files and first parts that may go with `model`. They lie beside it or above it, perhaps in a folder that is
/// called `kind`, and their names speak of no other model.
fn companions<'a>(files: &'a [String], model: &str, kind: &str) -> impl Iterator<Item = &'a str> {
    let known = words(model);
    files.iter().map(String::as_str).filter(move |file| {
        let place = folder(file).to_ascii_lowercase();
        let place = place.strip_suffix(&format!("{kind}/")).unwrap_or(&place);
        let fits = |word: &String| {
            known.contains(word) || [kind, "shared", "ud"].contains(&&word[..]) || quant_bits(word).is_some()
        };
        let is_first = file.ends_with(".gguf") && parts(file)[0] == *file;
        is_first && model.to_ascii_lowercase().starts_with(place) && words(file).iter().all(fits)
    })
}

/// Whether the name has the word `PLE`, as in `ple-m.gguf` or `m-PLE-Q8_0.gguf`, and not as in `no-ple-m.gguf`.
fn names_table(file: &str) -> bool {
    let words = words(file);
    words.iter().any(|word| word == "ple") && !words.windows(2).any(|pair| pair == ["no", "ple"])
}

/// The words of a file's name in lower case, without the numbers of a part.
fn words(file: &str) -> Vec<String> {
    let name = base_name(file).trim_end_matches(".gguf").to_ascii_lowercase();
    let is_numbering = |word: &str| word == "of" || word.len() == 5 && word.parse::<u32>().is_ok();
    name.split(['-', '.']).filter(|word| !is_numbering(word)).map(String::from).collect()
}

/// About how many bits a weight has, going by the name.
fn bits(file: &str) -> u32 {
    words(file).iter().rev().find_map(|word| quant_bits(word)).unwrap_or(0)
}

fn quant_bits(word: &str) -> Option<u32> {
    let mut rest =
        ["q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"].iter().filter_map(|start| word.strip_prefix(start));
    rest.find_map(|rest| rest.split('_').next()?.parse().ok())
}

/// The model with this quantisation, or the usual one.
pub(super) fn model<'a>(files: &'a [String], quant: Option<&str>) -> Option<&'a str> {
    // The shortest name, since `Q4_K_M` also ends `UD-Q4_K_M`.
    let with = |quant| models(files).filter(|file| has_quant(file, quant)).min_by_key(|file| file.len());
    match quant {
        Some(quant) => with(quant),
        None => DEFAULT_QUANTS.into_iter().find_map(with).or_else(|| models(files).next()),
    }
}

/// The encoder in the folder nearest above `model`. Under a lease its size costs no VRAM, so 16 bits are preferred, and
/// of those BF16: ggml sums the products of F16 weights in F16, which real vision towers overflow.
pub(super) fn mmproj<'a>(files: &'a [String], model: &str) -> Option<&'a str> {
    let rank =
        |file: &str| ["BF16", "F16", "Q8_0"].iter().position(|quant| has_quant(file, quant)).unwrap_or(usize::MAX);
    files
        .iter()
        .map(String::as_str)
        .filter(|file| file.ends_with(".gguf") && base_name(file).to_ascii_lowercase().contains("mmproj"))
        .filter(|file| model.starts_with(folder(file)))
        .min_by_key(|file| (std::cmp::Reverse(folder(file).len()), rank(file)))
}

/// All the files of the model that `file` belongs to, such as `m-00001-of-00002.gguf` and its sibling.
pub fn parts(file: &str) -> Vec<String> {
    let number = |digits: &str| digits.parse::<u32>().ok().filter(|number| digits.len() == 5 && *number > 0);
    let split = || {
        let (start, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, index) = start.rsplit_once('-')?;
        let count = number(index).and(number(count))?;
        Some((1..=count).map(|index| format!("{stem}-{index:05}-of-{count:05}.gguf")).collect())
    };
    split().unwrap_or_else(|| vec![file.to_owned()])
}

fn folder(file: &str) -> &str {
    &file[..file.len() - base_name(file).len()]
}

fn base_name(file: &str) -> &str {
    file.rsplit('/').next().unwrap_or(file)
}

/// Whether `quant` is a whole word of the name: `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
fn has_quant(file: &str, quant: &str) -> bool {
    let (file, quant) = (file.to_ascii_uppercase(), quant.to_ascii_uppercase());
    file.match_indices(&quant).any(|(at, _)| {
        !file[..at].ends_with(|c: char| c.is_ascii_alphanumeric())
            && file[at + quant.len()..].starts_with(['.', '-', '/'])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn repository() -> Vec<String> {
        let files = "README.md imatrix.gguf m-BF16.gguf m-F16.gguf m-UD-Q4_K_M.gguf m-Q4_K_M.gguf m-IQ4_XS.gguf \
            Q8_0/m-Q8_0-00002-of-00002.gguf Q8_0/m-Q8_0-00001-of-00002.gguf mmproj-BF16.gguf mmproj-F16.gguf \
            other/mmproj-F16.gguf mmproj-Q8_0.gguf";
        files.split_whitespace().map(String::from).collect()
    }

    #[test]
    fn a_quantisation_is_matched_as_a_whole_word_in_any_case() {
        let files = repository();
        assert_eq!(model(&files, None), Some("m-Q4_K_M.gguf"));
        assert_eq!(model(&files, Some("ud-q4_k_m")), Some("m-UD-Q4_K_M.gguf"));
        assert_eq!(model(&files, Some("f16")), Some("m-F16.gguf"));
        assert_eq!(model(&files, Some("Q4_K")), None);
        assert_eq!(model(&files, Some("Q4_XS")), None);
    }

    #[test]
    fn a_split_model_starts_at_its_first_part_and_finds_the_encoder_above_it() {
        let files = repository();
        let first = model(&files, Some("Q8_0")).unwrap();
        assert_eq!(parts(first), [first, "Q8_0/m-Q8_0-00002-of-00002.gguf"]);
        assert_eq!(mmproj(&files, first), Some("mmproj-BF16.gguf"));
        assert_eq!(mmproj(&files, "other/m.gguf"), Some("other/mmproj-F16.gguf"));
    }

    #[test]
    fn a_table_and_a_head_are_found_under_each_publisher_s_names_and_never_taken_for_the_model() {
        for (names, table_at, head_at) in [
            ("no-ple-Q-35B-Q4_K_M ple-Q-35B-Q8_0 ple-Q-35B-IQ4_NL mtp-Q-35B-BF16 mtp-Q-35B-Q4_0", Some(2), Some(4)),
            ("Q-35B-Q4_K_M-noPLE Q-35B-PLE-F8_E4M3 Q-9B-PLE-IQ4_NL mtp-Q-9B-Q4_0", Some(1), None),
            ("m-no-ple m-ple mtp-m", Some(1), Some(2)),
            (
                "UD-IQ4_XS/Q-UD-IQ4_XS-00001-of-00002 PLE/ple-Q-IQ4_NL-00002-of-00002 PLE/ple-Q-IQ4_NL-00001-of-00002 \
                MTP/mtp-Q-shared-Q4_K_M MTP/mtp-Q-Q8_0 other/mtp-Q-Q4_K_M",
                Some(2),
                Some(4),
            ),
            ("Q-Q4_K_M-PLE-Q8_0 Q-Q5_K_M-PLE-Q8_0", None, None),
        ] {
            let files: Vec<_> = names.split_whitespace().map(|name| format!("{name}.gguf")).collect();
            let at = |place: Option<usize>| place.map(|place| files[place].as_str());
            assert_eq!(model(&files, None), at(Some(0)), "{names}");
            assert_eq!((table(&files, &files[0]), head(&files, &files[0])), (at(table_at), at(head_at)), "{names}");
        }
    }

    #[test]
    fn a_reference_cannot_leave_the_cache() {
        for text in ["repo", "../repo", "user/..", "a/b/c", "/b", "a/", "a b/c"] {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
        assert_eq!("a/b.c:Q8_0".parse::<Reference>().unwrap().to_string(), "a/b.c:Q8_0");
    }
}
