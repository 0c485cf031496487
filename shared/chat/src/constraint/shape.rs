//! Sets of JSON values, in a form with no references and no combinators: each is a plain union of kinds.

use std::collections::HashMap;
use std::ops::Index;
use std::sync::Arc;

use serde_json::Value;

use super::pattern::Pattern;

/// A grammar leaves out bounds beyond these, which are called far. It would count a length with one state for each
/// character, and schemas give such bounds to say how many bits a type has.
const LONGEST_NEAR: usize = 100_000;
const FAR_NUMBER: f64 = 1e15;

/// A set of values, by its place among the [`Shapes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape(pub usize);

/// The sets that a request's schemas describe. They may contain each other.
pub struct Shapes(pub(super) Vec<Vec<Kind>>);

/// Values of one type.
pub enum Kind {
    /// One value that is neither an array nor an object.
    Literal(Value),
    Number(Number),
    Text(Text),
    Array(Array),
    Object(Object),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Number {
    pub integer: bool,
    pub least: Option<Bound>,
    pub most: Option<Bound>,
    /// What it is a multiple of.
    pub step: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Bound {
    pub at: f64,
    pub exclusive: bool,
}

/// The range of a length.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Length {
    pub least: usize,
    pub most: Option<usize>,
}

#[derive(Default)]
pub struct Text {
    pub length: Length,
    pub patterns: Vec<Arc<Pattern>>,
    pub format: Option<&'static str>,
}

pub struct Array {
    pub length: Length,
    /// The first items, and all others.
    pub prefix: Vec<Shape>,
    pub rest: Shape,
}

pub struct Object {
    /// The required ones come first.
    pub listed: Vec<Property>,
    pub patterns: Vec<Arc<Pattern>>,
    /// The values of other keys, by the set of `patterns` that the key matches, as bits.
    pub unlisted: Vec<Shape>,
    /// Whether other keys wait until the required ones have been written.
    pub unlisted_last: bool,
}

pub struct Property {
    pub name: String,
    pub shape: Shape,
    pub required: bool,
}

impl Shape {
    pub const ANY: Self = Self(0);
}

impl Default for Shapes {
    fn default() -> Self {
        let literals = [Value::Null, true.into(), false.into()].map(Kind::Literal);
        let others = [
            Kind::Number(Number::default()),
            Kind::Text(Text::default()),
            Kind::Array(Array { length: Length::default(), prefix: Vec::new(), rest: Shape::ANY }),
            Kind::Object(Object { listed: vec![], patterns: vec![], unlisted: vec![Shape::ANY], unlisted_last: false }),
        ];
        Self(vec![literals.into_iter().chain(others).collect()])
    }
}

impl Index<Shape> for Shapes {
    type Output = [Kind];

    fn index(&self, shape: Shape) -> &[Kind] {
        &self.0[shape.0]
    }
}

impl Shapes {
    /// The kinds of object in `shape`.
    pub fn objects(&self, shape: Shape) -> impl Iterator<Item = &Object> {
        self[shape].iter().filter_map(|kind| if let Kind::Object(object) = kind { Some(object) } else { None })
    }

    /// Whether `value` is in `shape`, whatever its `format`.
    pub fn contains(&self, shape: Shape, value: &Value) -> bool {
        self.judge(shape, value, &mut HashMap::new())
    }

    /// Without the `verdicts` so far, each level of nested choices would double the work.
    fn judge(&self, shape: Shape, value: &Value, verdicts: &mut HashMap<(Shape, *const Value), bool>) -> bool {
        if !value.is_array() && !value.is_object() {
            return self[shape].iter().any(|kind| kind.contains_scalar(value));
        }
        let case = (shape, std::ptr::from_ref(value));
        if let Some(&verdict) = verdicts.get(&case) {
            return verdict;
        }
        let verdict = self[shape].iter().any(|kind| match (kind, value) {
            (Kind::Array(array), Value::Array(items)) => {
                let fits = |(place, item)| self.judge(array.item(place), item, verdicts);
                array.length.contains(items.len()) && items.iter().enumerate().all(fits)
            }
            (Kind::Object(object), Value::Object(fields)) => {
                object.listed.iter().all(|property| !property.required || fields.contains_key(&property.name))
                    && fields.iter().all(|(key, field)| self.judge(object.value(key), field, verdicts))
            }
            _ => false,
        });
        verdicts.insert(case, verdict);
        verdict
    }

    pub(super) fn has_far_bounds(&self) -> bool {
        self.0.iter().flatten().any(|kind| match kind {
            Kind::Number(number) => number.near() != *number,
            Kind::Text(Text { length, .. }) | Kind::Array(Array { length, .. }) => length.near() != *length,
            Kind::Literal(_) | Kind::Object(_) => false,
        })
    }

    /// Takes out each kind, of the shapes from `first` on, that no finite value has. A grammar would lead into those
    /// and have no way out.
    pub(super) fn prune(&mut self, first: Shape) {
        let mut inhabited: Vec<_> =
            (0..self.0.len()).map(|index| index < first.0 && !self.0[index].is_empty()).collect();
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            for index in (first.0..self.0.len()).rev() {
                if !inhabited[index] && self.0[index].iter().any(|kind| kind.is_inhabited(&inhabited)) {
                    (inhabited[index], has_grown) = (true, true);
                }
            }
        }
        self.0[first.0..].iter_mut().for_each(|kinds| kinds.retain(|kind| kind.is_inhabited(&inhabited)));
    }
}

impl Kind {
    pub fn is_string(&self) -> bool {
        matches!(self, Self::Text(_) | Self::Literal(Value::String(_)))
    }

    pub(super) fn is_container(&self) -> bool {
        matches!(self, Self::Array(_) | Self::Object(_))
    }

    pub(super) fn contains_scalar(&self, value: &Value) -> bool {
        match (self, value) {
            (Self::Literal(Value::Number(one)), Value::Number(other)) => one.as_f64() == other.as_f64(),
            (Self::Literal(literal), _) => literal == value,
            (Self::Number(number), Value::Number(value)) => value.as_f64().is_some_and(|value| number.contains(value)),
            (Self::Text(kind), Value::String(text)) => {
                kind.length.contains(text.chars().count()) && kind.patterns.iter().all(|pattern| pattern.matches(text))
            }
            _ => false,
        }
    }

    fn is_inhabited(&self, inhabited: &[bool]) -> bool {
        match self {
            Self::Literal(_) => true,
            Self::Number(number) => number.near().is_inhabited(),
            Self::Text(text) => text.length.contains(text.length.least),
            Self::Array(array) => {
                let distinct = array.length.least.min(array.prefix.len() + 1);
                array.length.contains(array.length.least) && (0..distinct).all(|place| inhabited[array.item(place).0])
            }
            Self::Object(object) => object.listed.iter().all(|one| !one.required || inhabited[one.shape.0]),
        }
    }
}

impl Number {
    /// Without its far bounds.
    pub(super) fn near(&self) -> Self {
        let near = |bound: Option<Bound>| bound.filter(|bound| bound.at.abs() < FAR_NUMBER);
        Self { least: near(self.least), most: near(self.most), ..*self }
    }

    fn contains(&self, value: f64) -> bool {
        self.least.is_none_or(|least| value > least.at || value == least.at && !least.exclusive)
            && self.most.is_none_or(|most| value < most.at || value == most.at && !most.exclusive)
            && self.spacing().is_none_or(|spacing| value % spacing == 0.0)
    }

    fn is_inhabited(&self) -> bool {
        let (Some(least), Some(most)) = (self.least, self.most) else { return true };
        let Some(spacing) = self.spacing() else { return self.contains(least.at.midpoint(most.at)) };
        let first = (least.at / spacing).ceil() * spacing;
        self.contains(first) || self.contains(first + spacing)
    }

    fn spacing(&self) -> Option<f64> {
        self.step.map(f64::from).or(self.integer.then_some(1.0))
    }
}

impl Length {
    /// Without a far bound.
    pub(super) fn near(self) -> Self {
        Self { most: self.most.filter(|&most| most <= LONGEST_NEAR), ..self }
    }

    pub fn contains(self, length: usize) -> bool {
        self.least <= length && self.most.is_none_or(|most| length <= most)
    }
}

impl Text {
    /// Whether its grammar takes any text that is written without JSON's escapes.
    pub fn is_free(&self) -> bool {
        self.length.near() == Length::default() && self.patterns.is_empty()
    }
}

impl Array {
    pub fn item(&self, place: usize) -> Shape {
        self.prefix.get(place).copied().unwrap_or(self.rest)
    }
}

impl Object {
    /// The shape of the value of `key`.
    pub fn value(&self, key: &str) -> Shape {
        if let Some(property) = self.listed.iter().find(|property| property.name == key) {
            return property.shape;
        }
        let matched = self.patterns.iter().enumerate().filter(|(_, pattern)| pattern.matches(key));
        self.unlisted[matched.map(|(bit, _)| 1_usize << bit).sum::<usize>()]
    }
}
