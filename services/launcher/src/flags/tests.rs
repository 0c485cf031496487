//! Command lines as people have them.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sublet_llama::{CacheType, CacheTypes, LoadMode};

use super::*;

fn words(line: &str) -> Vec<OsString> {
    line.split_whitespace().map(OsString::from).collect()
}

fn flags(line: &str) -> Flags {
    Invocation::parse(&words(line)).unwrap().flags().clone()
}

fn same(one: &str, other: &str) {
    assert_eq!(format!("{:?}", flags(one)), format!("{:?}", flags(other)), "{one}");
    assert_ne!(format!("{:?}", flags(one)), format!("{:?}", flags("")), "{one} changes nothing");
}

fn refusal(line: &str) -> String {
    Invocation::parse(&words(line)).unwrap_err().to_string()
}

#[test]
fn every_spelling_of_a_flag_means_the_same() {
    same("-ngl 20 -ctk q8_0 -ub 64 -np 2", "--n_gpu_layers 20 --cache-type-k=q8_0 --ubatch_size 64 --parallel 2");
    same("--flash-attn -c 512", "-c 512 -fa on");
    same("--draft-max 5 --draft-min 1", "--spec-draft-n-max 5 --spec-draft-n-min 1");
    same("--no-jinja --no_slots", "--jinja=off --slots=false");
    same("--mmproj-gpu-swap --mmproj-offload", "--mmproj-mode resident");
    same("-c 100 -c 200", "--ctx-size 200");
    same("plan -m a_b.gguf", "-m a_b.gguf");
}

#[test]
fn a_value_that_looks_like_a_flag_stays_a_value() {
    let flags = flags("-s -1 --presence-penalty -0.5 -m -ngl -n -1");
    let sampling = flags.sampling.changes();
    assert_eq!((sampling.seed, sampling.presence_penalty), (Some(-1), Some(-0.5)));
    assert_eq!(flags.source.model.unwrap(), Path::new("-ngl"));
}

#[test]
fn the_drafters_cache_follows_the_models_unless_it_is_given() {
    let flags = flags("-ctk q4_0 -ctv q8_0 -ctvd f32");
    assert_eq!(
        flags.drafting.cache(flags.memory.cache()),
        CacheTypes { keys: CacheType::Q4_0, values: CacheType::F32 }
    );
}

#[test]
fn the_ceilings_on_drafts_follow_the_drafters() {
    use sublet_domain::DrafterKind::{Head, Model, Ngram};
    let depths = |line, drafters: &[_]| flags(line).drafting.depths(drafters);
    assert_eq!(depths("--draft-max 5", &[]), [0]);
    assert_eq!(depths("", &[Model]), [2, 3, 4]);
    assert_eq!(depths("--spec-default --draft-max 3", &[Head, Ngram]), [3, 4, 8, 15]);
    assert_eq!(depths("--spec-default --draft-max 8 --spec-ngram-simple-size-m 6", &[Head, Ngram]), [8]);
    assert_eq!(depths("--spec-default --spec-ngram-simple-size-m 48", &[Ngram]), [2, 4, 8, 16, 32, 48]);
}

#[test]
fn look_ups_draft_by_default_but_get_no_memory_of_their_own() {
    use sublet_domain::DrafterKind::{Head, Ngram};
    for line in ["", "--draft-max 3", "--draft-min 1 --spec-ngram-simple-size-m 48"] {
        let drafting = flags(line).drafting;
        assert_eq!(drafting.ngram(), Some(3));
        assert_eq!((drafting.depths(&[Head, Ngram]), drafting.depths(&[Ngram])), (drafting.depths(&[Head]), vec![0]));
    }
    for line in ["--spec-type draft-mtp", "--spec-type none", "--draft-max 0", "--draft-min 3 --draft-max 3"] {
        assert_eq!(flags(line).drafting.ngram(), None, "{line}");
    }
}

#[test]
fn the_older_loading_switches_combine() {
    let modes =
        ["", "--no-mmap", "--mlock", "--no-mmap --mlock", "-lm dio"].map(|line| flags(line).compute.load_mode());
    same("--no-mmap --direct-io", "--no-mmap -lm dio");
    assert_eq!(modes, [LoadMode::Auto, LoadMode::Read, LoadMode::MapAndLock, LoadMode::Lock, LoadMode::Direct]);
}

#[test]
fn a_flag_without_effect_is_reported_and_takes_its_value_along() {
    let invocation = Invocation::parse(&words("--cache-reuse 256 -kvu -c 512")).unwrap();
    assert_eq!(invocation.ignored, ["--cache-reuse", "-kvu"]);
    assert_eq!(invocation.flags().memory.ctx_size.0, Some(512));
}

#[test]
fn llama_cpps_n_gram_drafters_are_ours() {
    use sublet_domain::DrafterKind::Ngram;
    let drafting = flags("--spec-type ngram-mod --spec-ngram-mod-n-match 24 --spec-ngram-mod-n-max 48").drafting;
    assert_eq!((drafting.ngram(), drafting.longest_look_up(), drafting.allows_mtp()), (Some(24), 48, false));
    let drafting = flags("--spec-default").drafting;
    assert!(drafting.names(Ngram) && drafting.allows_mtp());
}

#[test]
fn a_refusal_names_the_flag() {
    assert!(refusal("-ts 1,1").starts_with("-ts is a llama-server setting that Sublet does not have"));
    assert!(refusal("-nlg 99").contains("\"-nlg\""));
    assert!(refusal("--ctx-sise 5").contains("--ctx-size"));
    assert!(refusal("-c").contains("--ctx-size"));
    assert!(refusal("--temp nan").contains("--temp"));
    assert!(refusal("--spec-type draft-mtp,draft-eagle3").contains("draft-eagle3"));
    assert!(refusal("-mg 1").contains("CUDA_VISIBLE_DEVICES") && refusal("-ts 0,1").contains("CUDA_VISIBLE_DEVICES"));
}

/// Every name in every table.
fn names() -> Vec<String> {
    let mut command = Cli::command();
    command.build();
    let longs =
        command.get_arguments().flat_map(|flag| flag.get_all_aliases().into_iter().flatten().chain(flag.get_long()));
    let letters = command.get_arguments().filter_map(Arg::get_short).map(|letter| format!("-{letter}"));
    let tables = spelling::SINGLE_DASH.iter().chain(spelling::SHORTHANDS).map(|(name, _)| *name);
    let tables = tables.chain(foreign::all().flat_map(|flag| flag.names())).map(String::from);
    longs.map(|long| format!("--{long}")).chain(letters).chain(tables).collect()
}

#[test]
fn no_name_has_two_meanings_and_every_short_form_has_a_flag() {
    Cli::command().debug_assert();
    let mut names = names();
    for (_, meaning) in spelling::SINGLE_DASH {
        assert!(names.contains(&format!("--{meaning}")), "{meaning}");
    }
    names.sort();
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_words_are_parsed_or_refused_with_a_message(
        line in prop::collection::vec(prop_oneof![prop::sample::select(names()), "-{0,2}\\PC{0,4}", "-?[0-9]{1,11}"], 0..5),
    ) {
        if let Err(error) = Invocation::parse(&line.iter().map(OsString::from).collect::<Vec<_>>()) {
            prop_assert!(!error.to_string().is_empty());
        }
    }

    #[test]
    fn any_text_reaches_its_flag_unchanged(text in "-{0,2}[^\\x00]{1,20}") {
        let invocation = Invocation::parse(&["-hff".into(), text.clone().into()]).unwrap();
        prop_assert_eq!(invocation.flags().source.hf_file.as_ref(), Some(&text));
    }
}
