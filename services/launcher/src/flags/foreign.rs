//! llama-server's flags that Sublet does not have.
//!
//! A table's entry is a flag's names, then `=` if it takes a value, then the end of its `LLAMA_ARG_` variable.

use crate::Error;

/// They tune what Sublet does its own way, or switch off what it never does. Replies are the same without them.
///
/// llama-server too ignores `--context-shift` for a model with a recurrent state or an mmproj, and its `--props` allows a
/// request that sets nothing.
const WITHOUT_EFFECT: &str = "
    --context-shift CONTEXT_SHIFT, --props ENDPOINT_PROPS, -cpent --checkpoint-every-n-tokens = CHECKPOINT_EVERY_NT,
    -co --color, -cd --ctx-size-draft = CTX_SIZE_DRAFT, --spec-ngram-mod-n-min =, --spec-ngram-map-k-min-hits =,
    --spec-ngram-map-k4v-min-hits =, --spec-ngram-min-hits =, -lcs --lookup-cache-static =, -lcd --lookup-cache-dynamic =,
    -C --cpu-mask =, -Cr --cpu-range =, --cpu-strict =, --prio =, --poll =, -Cb --cpu-mask-batch =,
    -Crb --cpu-range-batch =, --cpu-strict-batch =, --prio-batch =, --poll-batch =, --numa = NUMA,
    --threads-http = THREADS_HTTP, --keep =, --swa-full SWA_FULL, --no-context-shift,
    -cms --checkpoint-min-step = CHECKPOINT_MIN_SPACING_NT, --cache-reuse = CACHE_REUSE,
    -kvu --kv-unified -no-kvu --no-kv-unified KV_UNIFIED, --cache-idle-slots --no-cache-idle-slots CACHE_IDLE_SLOTS,
    -sps --slot-prompt-similarity =, -cb --cont-batching -nocb --no-cont-batching CONT_BATCHING,
    -dt --defrag-thold = DEFRAG_THOLD, --perf --no-perf PERF, -e --escape --no-escape, --warmup --no-warmup,
    -bs --backend-sampling BACKEND_SAMPLING, -kvo --kv-offload, --repack -nr --no-repack REPACK, --no-host NO_HOST,
    --op-offload --no-op-offload, -lzm --lazy-mode = LAZY_MODE, -sm --split-mode = SPLIT_MODE,
    --mtmd-batch-max-tokens = MTMD_BATCH_MAX_TOKENS, --tags = TAGS, --sse-ping-interval = SSE_PING_INTERVAL,
    --no-ui-mcp-proxy --no-webui-mcp-proxy, -no-ag --no-agent,
    --models-memory-margin = MODELS_MEMORY_MARGIN, --prefill-assistant, --no-skip-chat-parsing,
    --log-colors = LOG_COLORS, --log-prefix --no-log-prefix LOG_PREFIX, --no-log-jsonl,
    -ndio --no-direct-io, --verbose-prompt, --log-timestamps --no-log-timestamps LOG_TIMESTAMPS,
    --spec-draft-p-min --draft-p-min = SPEC_DRAFT_P_MIN,
    --spec-draft-p-split --draft-p-split = SPEC_DRAFT_P_SPLIT, --spec-draft-n-ubatch = SPEC_DRAFT_N_UBATCH,
    --spec-draft-backend-sampling --no-spec-draft-backend-sampling SPEC_DRAFT_BACKEND_SAMPLING,
    --spec-draft-sampling = SPEC_DRAFT_SAMPLING, --spec-ngram-simple-min-hits =,
    --spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft = N_GPU_LAYERS_DRAFT,
    --spec-draft-threads -td --threads-draft =, --spec-draft-threads-batch -tbd --threads-batch-draft =,
    --spec-draft-cpu-mask -Cd --cpu-mask-draft =, --spec-draft-cpu-range -Crd --cpu-range-draft =,
    --spec-draft-cpu-strict --cpu-strict-draft =, --spec-draft-prio --prio-draft =, --spec-draft-poll --poll-draft =,
    --spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft =, --spec-draft-cpu-strict-batch --cpu-strict-batch-draft =,
    --spec-draft-prio-batch --prio-batch-draft =, --spec-draft-poll-batch --poll-batch-draft =";

/// Going on without one of these would serve something other than what was asked for. Each group has its advice.
const MISSING: &[(&str, &str)] = &[
    (
        "it uses one GPU; choose which with CUDA_VISIBLE_DEVICES",
        "-ts --tensor-split = TENSOR_SPLIT, -mg --main-gpu = MAIN_GPU, --rpc = RPC, --list-devices,
        --spec-draft-device -devd --device-draft =",
    ),
    (
        "it places weights by --gpu-layers, --n-cpu-moe and --override-tensor",
        "--moe-cache-mib = MOE_CACHE_MIB, --moe-cache-cpu-share = MOE_CACHE_CPU_SHARE, -ncffn --n-cpu-ffn = N_CPU_FFN,
        -nkvo --no-kv-offload",
    ),
    (
        "its drafters are draft-mtp, ngram-simple and the file that --model-draft names",
        "--spec-draft-hf -hfd -hfrd --hf-repo-draft = SPEC_DRAFT_HF_REPO,
        --spec-draft-override-tensor -otd --override-tensor-draft =, --spec-draft-cpu-moe -cmoed --cpu-moe-draft,
        --spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft =,
        --spec-synth-len =, --spec-synth-rates =",
    ),
    (
        "it runs the model as its file describes it",
        "--override-kv =, --control-vector =,
        --control-vector-scaled =, --control-vector-layer-range =, --check-tensors",
    ),
    (
        "a request sets this for itself",
        "--grammar =, --grammar-file =, -j --json-schema =, -jf --json-schema-file =,
        --no-prefill-assistant",
    ),
    (
        "give the model by --model, --hf-repo or --models-dir",
        "-mu --model-url = MODEL_URL, -mmu --mmproj-url = MMPROJ_URL, -dr --docker-repo = DOCKER_REPO, -cl --cache-list,
        --embd-gemma-default, --fim-qwen-1.5b-default, --fim-qwen-3b-default, --fim-qwen-7b-default,
        --fim-qwen-7b-spec, --fim-qwen-14b-spec, --fim-qwen-30b-default, --gpt-oss-20b-default, --gpt-oss-120b-default,
        --vision-gemma-4b-default, --vision-gemma-12b-default",
    ),
    (
        "all slots share one cache of --ctx-size tokens, and a reply ends when that is full",
        "--kv-unified-per-slot = KV_UNIFIED_PER_SLOT",
    ),
    (
        "it logs plain lines, and never a prompt",
        "--log-jsonl LOG_JSONL, --log-prompts-dir =",
    ),
    ("it finds FFmpeg on its PATH", "--video-ffmpeg-dir ="),
    (
        "leave it out",
        "-sp --special, --skip-chat-parsing SKIP_CHAT_PARSING,
        --embd-normalize =,
        --tts-lang =,
        --tts-voice =, --reuse-port REUSE_PORT, --path = STATIC_PATH, --api-prefix = API_PREFIX,
        --cors-methods = CORS_METHODS, --cors-headers = CORS_HEADERS,
        --cors-credentials --no-cors-credentials, --ui-config --webui-config =, --ui-config-file --webui-config-file =,
        --ui-mcp-proxy --webui-mcp-proxy UI_MCP_PROXY, --ui-mcp-proxy-allow-private-urls, --tools = TOOLS,
        --tools-runtime =, --allow-unauthenticated-tools, --mcp-servers-config = MCP_SERVERS_CONFIG,
        --mcp-servers-json = MCP_SERVERS_JSON, -ag --agent AGENT, --connect CONNECT, --connect-code =",
    ),
];

/// Whether this value of a missing flag asks for what Sublet does anyway.
fn is_harmless(name: &str, value: &str) -> bool {
    let number = |text: &str| text.trim().parse::<f32>().ok();
    match name {
        "--main-gpu" | "--moe-cache-mib" | "--n-cpu-ffn" | "--spec-draft-n-cpu-moe" => number(value) == Some(0.0),
        "--kv-unified-per-slot" => number(value) == Some(0.0),
        "--tensor-split" => {
            let mut shares = value.split([',', '/']).map(number);
            shares.next().flatten().is_some() && shares.all(|share| share == Some(0.0))
        }
        "--spec-draft-device" => value.eq_ignore_ascii_case("CUDA0"),
        "--embd-normalize" => value == "2",
        "--api-prefix" => value.is_empty(),
        _ => false,
    }
}

/// A flag of llama-server's.
pub(super) struct Foreign {
    entry: &'static str,
    pub takes_value: bool,
    /// What to say in refusing it, unless it may be ignored.
    advice: Option<&'static str>,
}

impl Foreign {
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.entry.split_whitespace().filter(|word| word.starts_with('-'))
    }

    pub fn variable(&self) -> Option<String> {
        let end = self.entry.split_whitespace().find(|word| word.starts_with(char::is_alphabetic))?;
        Some(format!("LLAMA_ARG_{end}"))
    }

    /// Whether the server may start although the user gave this flag, as `written` and with `value`.
    pub fn allow(&self, written: &str, value: Option<&str>) -> Result<(), Error> {
        let is_harmless = value.is_some_and(|value| self.names().any(|name| is_harmless(name, value)));
        self.advice.filter(|_| !is_harmless).map_or(Ok(()), |advice| {
            Err(Error::Flags(format!("{written} is a llama-server setting that Sublet does not have: {advice}")))
        })
    }
}

pub(super) fn all() -> impl Iterator<Item = Foreign> {
    let groups = MISSING.iter().map(|(advice, table)| (Some(*advice), *table)).chain([(None, WITHOUT_EFFECT)]);
    groups.flat_map(|(advice, table)| {
        table.split(',').map(move |entry| Foreign { entry, takes_value: entry.contains('='), advice })
    })
}

pub(super) fn by_name(name: &str) -> Option<Foreign> {
    all().find(|flag| flag.names().any(|known| known == name))
}

/// The variables that are set and have no effect, or the refusal of one that would be missed.
pub(super) fn in_environment(read: impl Fn(&str) -> Option<String>) -> Result<Vec<String>, Error> {
    let mut ignored = Vec::new();
    for flag in all() {
        let Some(variable) = flag.variable() else { continue };
        let asks =
            |value: &String| !value.is_empty() && (flag.takes_value || super::values::on_off(value) != Ok(false));
        if let Some(value) = read(&variable).filter(asks) {
            flag.allow(&variable, Some(&value))?;
            ignored.push(variable);
        }
    }
    Ok(ignored)
}
