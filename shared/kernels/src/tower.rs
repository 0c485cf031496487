//! Single nodes of a vision tower that a kernel of ours computes faster. mtmd's graphs cannot be changed before they are
//! allocated, so these are recognised as they are launched.

use sublet_ggml::{
    Backend, Computer, Graph, Node, Operation, Result, Runs, Stream, Substitute, Tensor, Type, substitute_with,
};

use crate::arguments::{ATTENTION_QUERIES, ATTENTION_THREADS, Addition, Attention, Narrowing, Strided};
use crate::forms::TOWER as OPERATION;
use crate::module::{Launch, TOWER, at};
use crate::{Form, Forms, Random, run_trial};

/// Below this, launching takes longer than the work, and ggml may have fused the node with others.
const MANY_ELEMENTS: usize = 1 << 20;
const THREADS: usize = 256;
const ELEMENTS_PER_BLOCK: usize = THREADS * 4;

/// Has the mmproj files that are loaded from now on use the kernels, if `forms` allows it.
pub fn serve_towers(forms: &Forms) {
    if forms.has_kernel(OPERATION) {
        std::thread::spawn(|| TOWER.code().is_ok());
    }
    // The executor also waits for streamed weights, so it is wanted either way.
    substitute_with(if forms.has_kernel(OPERATION) { substitute } else { |_| None });
}

/// Runs each of the kernels against ggml's own.
pub fn check_towers(backend: Backend) -> Forms {
    let mut forms = Forms::default();
    forms.check(backend, OPERATION, true, |form| {
        let (mut computer, mut random) = (Computer::new(backend)?, Random::new(backend));
        let trial = |size| {
            let (tokens, heads, graph) = (200, 3, Graph::new(backend, 64));
            let mut floats = |shape: &[usize]| random.floats(shape).map(|tensor| graph.stored(&tensor));
            let whole = [size, heads, tokens];
            let (queries, keys, values, bias) = (floats(&whole)?, floats(&whole)?, floats(&whole)?, floats(&[size])?);
            let result =
                attention_with_bias(form, [queries, keys, values].map(|tensor| tensor.swap(1, 2)), bias).output();
            let mut program = computer.prepare(graph, Runs::AsTrial)?;
            run_trial(OPERATION, &mut computer, &mut program, result)
        };
        [64, 72].into_iter().map(trial).collect()
    });
    forms
}

fn attention_with_bias<'g>(form: Form, [queries, keys, values]: [Tensor<'g>; 3], bias: Tensor<'g>) -> Tensor<'g> {
    const SCALE: f32 = 0.25;
    if form == Form::Plain {
        return queries.flash_attention(keys.cast(Type::F16), values.cast(Type::F16), None, SCALE) + bias;
    }
    let (graph, [size, tokens, heads, _]) = (queries.graph(), queries.shape());
    // SAFETY: the nodes have the layouts that `substitute` asks for.
    unsafe {
        let [keys, values] = [keys, values].map(|floats| graph.kernel(Type::F16, &floats.shape(), &[floats], narrow));
        let attend = |node: &Node, stream| attend_with(SCALE, node, stream);
        let mixed = graph.kernel(Type::F32, &[size, heads, tokens], &[queries, keys, values], attend);
        graph.kernel(Type::F32, &mixed.shape(), &[mixed, bias], add)
    }
}

fn substitute(node: &Node) -> Option<Substitute> {
    match node.operation() {
        Operation::OpenAttention(_) if suits_attention(node) => Some(attend),
        Operation::Add if is_plain_sum(node) => Some(add),
        Operation::Copy if is_narrowing(node) => Some(narrow),
        _ => None,
    }
}

fn strided(node: &Node) -> Strided {
    let [_, token_bytes, head_bytes, batch_bytes] = node.strides().map(|bytes| bytes as i64);
    Strided { data: at(node), token_bytes, head_bytes, batch_bytes }
}

fn is_aligned(node: &Node, kind: Type) -> bool {
    let [first, rows, heads, batches] = node.strides();
    node.kind() == kind && first == kind.bytes(1) && (node.address() | rows | heads | batches).is_multiple_of(16)
}

fn is_large(node: &Node) -> bool {
    (MANY_ELEMENTS..=i32::MAX as usize).contains(&node.elements()) && node.is_contiguous()
}

fn suits_attention(node: &Node) -> bool {
    let [queries, keys, values] = [0, 1, 2].map(|index| node.source(index));
    let shaped = matches!(keys.shape()[0], 64 | 72)
        && keys.shape() == values.shape()
        && queries.shape()[2..] == keys.shape()[2..];
    shaped && is_aligned(queries, Type::F32) && is_aligned(keys, Type::F16) && is_aligned(values, Type::F16)
}

fn attend(node: &Node, stream: Stream) -> Result<()> {
    let Operation::OpenAttention(scale) = node.operation() else { unreachable!("`substitute` chose it") };
    attend_with(scale, node, stream)
}

fn attend_with(scale: f32, node: &Node, stream: Stream) -> Result<()> {
    let ([size, query_count, heads, batches], key_count) = (node.source(0).shape(), node.source(1).shape()[1] as i32);
    let [queries, keys, values] = [0, 1, 2].map(|index| strided(node.source(index)));
    let argument =
        Attention { queries, keys, values, output: at(node), query_count: query_count as i32, key_count, scale };
    let grid = [query_count.div_ceil(ATTENTION_QUERIES as usize), heads, batches];
    let kernel = if size == 72 { c"attention_72" } else { c"attention_64" };
    // SAFETY: the node suits the kernel, and the sizes are its own.
    unsafe { TOWER.launch(stream, Launch::new(kernel, grid, ATTENTION_THREADS as usize), argument) }
}

/// Of two tensors, or of one row to each row.
fn is_plain_sum(node: &Node) -> bool {
    let (left, right) = (node.source(0), node.source(1));
    let repeats_simply = right.shape() == node.shape() || right.shape() == [node.shape()[0], 1, 1, 1];
    is_large(node)
        && repeats_simply
        && [node, left, right].iter().all(|node| node.is_contiguous() && is_aligned(node, Type::F32))
}

fn add(node: &Node, stream: Stream) -> Result<()> {
    let (left, right, count) = (node.source(0), node.source(1), node.elements());
    let argument = Addition {
        left: at(left),
        right: at(right),
        output: at(node),
        count: count as u32,
        right_count: right.elements() as u32,
    };
    // SAFETY: the node is a plain sum, and the sizes are its own.
    unsafe {
        TOWER.launch(stream, Launch::new(c"add_rows", [count.div_ceil(ELEMENTS_PER_BLOCK), 1, 1], THREADS), argument)
    }
}

fn is_narrowing(node: &Node) -> bool {
    let (floats, fits_grid) = (node.source(0), node.shape()[2..].iter().all(|&length| length <= u16::MAX.into()));
    is_large(node)
        && fits_grid
        && node.shape() == floats.shape()
        && is_aligned(node, Type::F16)
        && is_aligned(floats, Type::F32)
}

fn narrow(node: &Node, stream: Stream) -> Result<()> {
    let [size, tokens, heads, batches] = node.shape();
    let argument =
        Narrowing { input: strided(node.source(0)), output: at(node), size: size as u32, tokens: tokens as u32 };
    let grid = [(size * tokens).div_ceil(ELEMENTS_PER_BLOCK), heads, batches];
    // SAFETY: the node is a narrowing, and the sizes are its own.
    unsafe { TOWER.launch(stream, Launch::new(c"to_halves", grid, THREADS), argument) }
}
