//! Nodes of a vision tower that a kernel of ours computes faster. mtmd's graphs cannot be changed before they are
//! allocated, so these are recognised as they are launched.

use sublet_ggml::{
    Backend, Computer, Graph, GridRope, Node, Operation, Result, Runs, Stream, Substitute, Tensor, Type,
    substitute_with,
};

use crate::arguments::{
    self, ATTENTION_QUERIES, ATTENTION_THREADS, Addition, Attention, MOST_GRID_PAIRS, NORM_ROWS, Narrowing, Strided,
};
use crate::forms::TOWER as OPERATION;
use crate::module::{Launch, TOWER, at};
use crate::{Form, Forms, Random, run_trial};

/// Below this, launching a lone sum or copy takes longer than the work, and ggml may have fused it with others.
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
    forms.check(backend, OPERATION, backend.is_gpu(), |form| {
        let (mut computer, mut random) = (Computer::new(backend)?, Random::new(backend));
        let mut results = Vec::new();
        for size in [64, 72] {
            for steps in [attention_trial, elements_trial] {
                let graph = Graph::new(backend, 64);
                let result = steps(form, &graph, &mut random, size)?.output();
                let mut program = computer.prepare(graph, Runs::AsTrial)?;
                results.push(run_trial(OPERATION, &mut computer, &mut program, result)?);
            }
        }
        Ok(results)
    });
    forms
}

fn attention_trial<'g>(form: Form, graph: &'g Graph, random: &mut Random, size: usize) -> Result<Tensor<'g>> {
    const SCALE: f32 = 0.25;
    let (tokens, heads) = (200, 3);
    let mut floats = |shape: &[usize]| random.floats(shape).map(|tensor| graph.stored(&tensor));
    let whole = [size, heads, tokens];
    let [queries, keys, values] = [floats(&whole)?, floats(&whole)?, floats(&whole)?].map(|tensor| tensor.swap(1, 2));
    let bias = floats(&[size])?;
    if form == Form::Plain {
        return Ok(queries.flash_attention(keys.cast(Type::F16), values.cast(Type::F16), None, SCALE) + bias);
    }
    // SAFETY: the nodes have the layouts that `substitute` asks for.
    unsafe {
        let [keys, values] = [keys, values].map(|floats| graph.kernel(Type::F16, &floats.shape(), &[floats], narrow));
        let attend = |node: &Node, stream| attend_with(SCALE, node, stream);
        let mixed = graph.kernel(Type::F32, &[size, heads, tokens], &[queries, keys, values], attend);
        let add = |node: &Node, stream| add(node, Afterwards::Nothing, stream);
        Ok(graph.kernel(Type::F32, &mixed.shape(), &[mixed, bias], add))
    }
}

/// A layer's steps between its products, one after another.
fn elements_trial<'g>(form: Form, graph: &'g Graph, random: &mut Random, size: usize) -> Result<Tensor<'g>> {
    const EPSILON: f32 = 1e-6;
    let (tokens, heads, rope) = (51, 5, GridRope { row_pairs: size / 4, base: 10_000.0 });
    let (shape, places) = ([size * heads, tokens], graph.stored(&random.integers(4 * tokens, 128)?));
    // Not centred, so that the mean counts.
    let input = graph.stored(&random.between(Type::F32, &shape, -1.0, 5.0)?);
    let mut floats = |shape: &[usize]| random.floats(shape).map(|tensor| graph.stored(&tensor));
    let (weight, bias, residual) = (floats(&shape[..1])?, floats(&shape[..1])?, floats(&shape)?);
    let later_heads = |rows: Tensor<'g>| rows.reshape(&[size, heads, tokens]).narrow(1, 1, heads - 1);
    if form == Form::Plain {
        let active = (input.layer_norm(EPSILON) * weight + bias + weight).gelu();
        return Ok(later_heads(active + bias + residual).grid_rope(places, rope));
    }
    // SAFETY: the nodes have the layouts that `substitute` asks for.
    unsafe {
        let normed = graph.kernel(Type::F32, &shape, &[input, weight, bias], |node, stream| {
            normalize(node, [node.source(1), node.source(2)], EPSILON, stream)
        });
        let active =
            graph.kernel(Type::F32, &shape, &[normed, weight], |node, stream| add(node, Afterwards::Gelu, stream));
        let summed = later_heads(graph.kernel(Type::F32, &shape, &[active, bias, residual], |node, stream| {
            add(node, Afterwards::Add(node.source(2)), stream)
        }));
        Ok(graph.kernel(Type::F32, &summed.shape(), &[summed, places], move |node, stream| rotate(node, rope, stream)))
    }
}

/// Nodes are fused only where each overwrites the one before. Nothing else can then read what the kernel leaves out, and
/// the first node's place is that of the result.
fn substitute(nodes: &[&Node]) -> Option<Substitute> {
    let first = nodes[0];
    let is_step = |index: usize, operation| {
        nodes.get(index).is_some_and(|node| node.operation() == operation && overwrites(node, nodes[index - 1]))
    };
    let takes = |index: usize, operation, shape| {
        is_step(index, operation) && {
            let operand = nodes[index].source(1);
            is_floats(operand) && operand.shape() == shape && operand.address() != first.address()
        }
    };
    let run = |nodes, launch: fn(&[&Node], Stream) -> Result<()>| Some(Substitute { nodes, launch });
    let row = [first.shape()[0], 1, 1, 1];
    match first.operation() {
        Operation::OpenAttention(_) if suits_attention(first) => run(1, |nodes, stream| attend(nodes[0], stream)),
        Operation::Add if is_plain_sum(first) && is_step(1, Operation::Gelu) => {
            run(2, |nodes, stream| add(nodes[0], Afterwards::Gelu, stream))
        }
        Operation::Add if is_plain_sum(first) && takes(1, Operation::Add, first.shape()) => {
            run(2, |nodes, stream| add(nodes[0], Afterwards::Add(nodes[1].source(1)), stream))
        }
        Operation::Add if is_plain_sum(first) && is_large(first) => {
            run(1, |nodes, stream| add(nodes[0], Afterwards::Nothing, stream))
        }
        Operation::LayerNorm(_)
            if is_floats(first)
                && is_floats(first.source(0))
                && takes(1, Operation::Multiply, row)
                && takes(2, Operation::Add, row) =>
        {
            run(3, |nodes, stream| {
                let Operation::LayerNorm(epsilon) = nodes[0].operation() else { unreachable!("it was chosen above") };
                normalize(nodes[0], [nodes[1].source(1), nodes[2].source(1)], epsilon, stream)
            })
        }
        Operation::GridRope(_) if suits_rotation(first) => run(1, |nodes, stream| {
            let Operation::GridRope(rope) = nodes[0].operation() else { unreachable!("it was chosen above") };
            rotate(nodes[0], rope, stream)
        }),
        Operation::Copy if is_narrowing(first) => run(1, |nodes, stream| narrow(nodes[0], stream)),
        _ => None,
    }
}

fn overwrites(node: &Node, earlier: &Node) -> bool {
    std::ptr::eq(node.source(0), earlier) && node.address() == earlier.address() && is_floats(node)
}

/// In order, and few enough to count in 32 bits.
fn is_floats(node: &Node) -> bool {
    (1..=i32::MAX as usize).contains(&node.elements()) && node.is_contiguous() && is_aligned(node, Type::F32)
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
    repeats_simply && [node, left, right].into_iter().all(is_floats)
}

/// What is done to a sum before it is stored.
#[derive(Clone, Copy)]
enum Afterwards<'a> {
    Nothing,
    Gelu,
    /// A residual of its shape.
    Add(&'a Node),
}

fn add(node: &Node, afterwards: Afterwards, stream: Stream) -> Result<()> {
    let (left, right, count) = (node.source(0), node.source(1), node.elements());
    let argument = Addition {
        left: at(left),
        right: at(right),
        residual: if let Afterwards::Add(residual) = afterwards { at::<f32>(residual) } else { std::ptr::null_mut() },
        output: at(node),
        count: count as u32,
        right_count: right.elements() as u32,
        with_gelu: matches!(afterwards, Afterwards::Gelu).into(),
    };
    // SAFETY: the node is a plain sum, and the sizes are its own.
    unsafe {
        TOWER.launch(stream, Launch::new(c"add_rows", [count.div_ceil(ELEMENTS_PER_BLOCK), 1, 1], THREADS), argument)
    }
}

fn normalize(node: &Node, [weight, bias]: [&Node; 2], epsilon: f32, stream: Stream) -> Result<()> {
    let (width, rows, block_rows) = (node.shape()[0], node.elements() / node.shape()[0], NORM_ROWS as usize);
    let argument = arguments::LayerNorm {
        input: at(node.source(0)),
        weight: at(weight),
        bias: at(bias),
        output: at(node),
        width: width as u32,
        rows: rows as u32,
        epsilon,
    };
    // SAFETY: all are floats in order, the weight and the bias are one row long, and the sizes are the node's own.
    unsafe {
        TOWER.launch(stream, Launch::new(c"layer_norm", [rows.div_ceil(block_rows), 1, 1], block_rows * 32), argument)
    }
}

fn suits_rotation(node: &Node) -> bool {
    let ([size, _, _, batches], input) = (node.shape(), node.source(0));
    let shaped = size.is_multiple_of(8) && size / 2 <= MOST_GRID_PAIRS as usize && batches == 1;
    shaped && is_floats(node) && is_aligned(input, Type::F32) && input.bytes() <= u32::MAX as usize
}

fn rotate(node: &Node, rope: GridRope, stream: Stream) -> Result<()> {
    let ([size, heads, tokens, _], input) = (node.shape(), node.source(0));
    let ([_, head_stride, token_stride, _], pairs) =
        (input.strides().map(|bytes| (bytes / size_of::<f32>()) as u32), size / 2);
    let argument = arguments::GridRope {
        input: at(input),
        places: at(node.source(1)),
        output: at(node),
        head_stride,
        token_stride,
        pairs: pairs as u32,
        row_pairs: rope.row_pairs as u32,
        heads: heads as u32,
        ratio: rope.base.powf(-2.0 / pairs as f32),
    };
    // A thread turns four pairs, and there is one for each angle.
    let threads = (heads * pairs / 4).next_multiple_of(32).clamp(MOST_GRID_PAIRS as usize, THREADS);
    // SAFETY: the node suits the kernel, and the sizes are its own.
    unsafe { TOWER.launch(stream, Launch::new(c"grid_rope", [tokens, 1, 1], threads), argument) }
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

#[cfg(test)]
mod tests {
    use sublet_ggml::DeviceChoice;

    use super::*;

    /// How many of some steps one kernel takes, once ggml has allocated them. `steps` gets a matrix and a row.
    fn fused(steps: impl for<'g> Fn(Tensor<'g>, Tensor<'g>) -> Vec<Tensor<'g>>) -> Option<usize> {
        let backend = Backend::init(&DeviceChoice::Cpu).unwrap();
        let (graph, mut random) = (Graph::new(backend, 64), Random::new(backend));
        let [matrix, row] = [&[144, 7][..], &[144]].map(|shape| graph.stored(&random.floats(shape).unwrap()));
        let handles: Vec<_> = steps(matrix, row).into_iter().map(|step| step.schedule().handle()).collect();
        let program = Computer::new(backend).unwrap().prepare(graph, Runs::Seldom).unwrap();
        substitute(&handles.into_iter().map(|handle| program.node(handle)).collect::<Vec<_>>()).map(|it| it.nodes)
    }

    fn chain<'g>(first: Tensor<'g>, next: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Vec<Tensor<'g>> {
        vec![first, next(first)]
    }

    #[test]
    fn a_layer_s_small_steps_are_fused() {
        assert_eq!(fused(|matrix, row| chain(matrix + row, Tensor::gelu)), Some(2));
        assert_eq!(fused(|matrix, row| chain(matrix + row, |sum| sum + matrix)), Some(2));
        let norm = fused(|matrix, row| {
            let steps = chain(matrix.layer_norm(1e-6), |normed| normed * row);
            vec![steps[0], steps[1], steps[1] + row]
        });
        assert_eq!(norm, Some(3));
        let rope = fused(|matrix, _| {
            let places = matrix.graph().input(Type::I32, &[28]);
            vec![matrix.reshape(&[72, 2, 7]).grid_rope(places, GridRope { row_pairs: 18, base: 1e4 })]
        });
        assert_eq!(rope, Some(1));
    }

    #[test]
    fn a_step_whose_values_are_read_again_is_not_left_out() {
        assert_eq!(fused(|matrix, row| chain(matrix + row, |sum| sum + sum)), None);
        let read_later = fused(|matrix, row| {
            let steps = chain(matrix + row, Tensor::gelu);
            vec![steps[0], steps[1], steps[1] * steps[0]]
        });
        assert_eq!(read_later, None);
    }

    #[test]
    fn the_trial_s_plain_form_runs() {
        let backend = Backend::init(&DeviceChoice::Cpu).unwrap();
        let (graph, mut computer) = (Graph::new(backend, 64), Computer::new(backend).unwrap());
        let result = elements_trial(Form::Plain, &graph, &mut Random::new(backend), 72).unwrap().output();
        let mut program = computer.prepare(graph, Runs::AsTrial).unwrap();
        let values = run_trial(OPERATION, &mut computer, &mut program, result).unwrap();
        assert_eq!(values.iter().filter(|value| value.is_normal()).count(), 72 * 4 * 51);
    }
}
