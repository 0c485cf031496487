//! Reads JSON schemas into shapes, at a bounded cost.
//!
//! A value has to match several schemas at once, through `allOf`, `$ref` or the keywords beside an `anyOf`. Each such
//! set becomes one shape, and is read once, which also ends the recursion of a schema that contains itself.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::pattern::Pattern;
use super::shape::{Array, Bound, Kind, Length, Number, Object, Property, Shape, Shapes, Text};

const DEEPEST: usize = 64;
const MOST_PROPERTIES: usize = 1024;
const MOST_KEY_PATTERNS: usize = 4;
/// The highest lower bound of a length.
const LONGEST_LEAST: usize = 2000;
const FORMATS: [&str; 4] = ["date", "time", "date-time", "uuid"];
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
/// The keywords that the grammars made here cannot enforce.
const BEYOND_REACH: [&str; 9] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
    "dependencies",
];
/// The work that one schema may cause, and all of a request, in about the bytes that are read or written.
const WORK_FOR_A_SCHEMA: usize = 1 << 20;
const WORK_FOR_A_REQUEST: usize = 3 << 20;
/// The work of looking for every keyword in a schema, and of making a lexeme.
const LOOK_UPS: usize = 32;
const LEXEME: usize = 256;

/// Whether the model sees the schema.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rigour {
    /// It does not, and the caller relies on the grammar. A rule that cannot be enforced is refused. The grammar is
    /// all that tells the model which type and which keys are wanted, so it leads there.
    Strict,
    /// It reads the schema in its prompt, and a tool checks its own arguments. Such a rule is dropped.
    Loose,
}

/// The shapes of one request's schemas.
#[derive(Default)]
pub struct Schemas {
    pub shapes: Shapes,
    work: usize,
}

impl Schemas {
    /// The shape of `schema`. A fault starts with the path to its place.
    pub fn read(&mut self, schema: &Value, rigour: Rigour) -> Result<Shape, String> {
        let first = Shape(self.shapes.0.len());
        let mut reader = Reader {
            root: schema,
            rigour,
            limit: WORK_FOR_A_REQUEST.min(self.work + WORK_FOR_A_SCHEMA),
            schemas: self,
            known: HashMap::new(),
            patterns: HashMap::new(),
            unread: VecDeque::new(),
        };
        let shape = reader.read_all();
        match shape {
            Ok(_) => self.shapes.prune(first),
            Err(_) => self.shapes.0.truncate(first.0),
        }
        shape
    }
}

struct Reader<'a> {
    root: &'a Value,
    rigour: Rigour,
    schemas: &'a mut Schemas,
    limit: usize,
    /// The shape of each set of demands, by their addresses.
    known: HashMap<Vec<(*const Value, bool)>, Shape>,
    patterns: HashMap<&'a str, Option<Arc<Pattern>>>,
    unread: VecDeque<(Shape, Vec<Demand<'a>>, Place)>,
}

/// What a value has to match.
#[derive(Clone, Copy)]
enum Demand<'a> {
    Schema(&'a Value),
    Constant(&'a Value),
}

const NOTHING: Demand<'static> = Demand::Schema(&Value::Bool(false));

#[derive(Clone, Default)]
struct Place {
    path: String,
    depth: usize,
}

/// Demands with their references followed.
#[derive(Clone, Default)]
struct Flat<'a> {
    schemas: Vec<&'a Map<String, Value>>,
    constants: Vec<&'a Value>,
    /// The lists of which no alternative has been picked yet, and whether they hold constants.
    choices: Vec<(&'a [Value], bool)>,
    impossible: bool,
}

impl<'a> Flat<'a> {
    fn all(&self, keyword: &'static str) -> impl Iterator<Item = &'a Value> {
        self.schemas.iter().filter_map(move |&schema| schema.get(keyword)).filter(|value| !value.is_null())
    }

    fn has(&self, keywords: &[&'static str]) -> bool {
        keywords.iter().any(|keyword| self.all(keyword).next().is_some())
    }
}

impl<'a> Reader<'a> {
    fn read_all(&mut self) -> Result<Shape, String> {
        let root = self.shape(vec![Demand::Schema(self.root)], &Place::default(), "")?;
        while let Some((shape, demands, place)) = self.unread.pop_front() {
            let (mut flat, mut kinds) = (Flat::default(), Vec::new());
            demands.into_iter().try_for_each(|demand| self.gather(demand, &mut flat, &place, &mut Vec::new()))?;
            self.choose(flat, &place, 0, &mut kinds)?;
            self.schemas.shapes.0[shape.0] = kinds;
        }
        Ok(root)
    }

    /// The shape of what meets `demands`, one `step` below `parent`. It is read later.
    fn shape(&mut self, mut demands: Vec<Demand<'a>>, parent: &Place, step: &str) -> Result<Shape, String> {
        let place = Place { path: format!("{}{step}", parent.path), depth: parent.depth + 1 };
        self.spend(LOOK_UPS + demands.len() + place.path.len(), parent)?;
        let is_any = |schema: &Value| *schema == true || schema.as_object().is_some_and(Map::is_empty);
        demands.retain(|demand| !matches!(demand, Demand::Schema(schema) if is_any(schema)));
        if demands.is_empty() {
            return Ok(Shape::ANY);
        }
        let address = |demand: &Demand<'_>| match *demand {
            Demand::Schema(schema) => (std::ptr::from_ref(schema), false),
            Demand::Constant(constant) => (std::ptr::from_ref(constant), true),
        };
        let mut key: Vec<_> = demands.iter().map(address).collect();
        key.sort_unstable();
        key.dedup();
        if let Some(&shape) = self.known.get(&key) {
            return Ok(shape);
        }
        if place.depth > DEEPEST {
            return self.give_up(&place, &format!("is nested more than {DEEPEST} deep")).map(|()| Shape::ANY);
        }
        let shape = Shape(self.schemas.shapes.0.len());
        self.schemas.shapes.0.push(Vec::new());
        self.known.insert(key, shape);
        self.unread.push_back((shape, demands, place));
        Ok(shape)
    }

    /// Adds `demand` to `flat`, with its `$ref` and its `allOf`. `within` holds the schemas that have led to it.
    fn gather(
        &mut self,
        demand: Demand<'a>,
        flat: &mut Flat<'a>,
        place: &Place,
        within: &mut Vec<*const Map<String, Value>>,
    ) -> Result<(), String> {
        self.spend(LOOK_UPS + flat.schemas.len(), place)?;
        let schema = match demand {
            Demand::Schema(Value::Object(schema)) => schema,
            Demand::Schema(Value::Bool(allows)) => {
                flat.impossible |= !allows;
                return Ok(());
            }
            Demand::Schema(_) => return self.give_up(place, "must be an object or a boolean"),
            Demand::Constant(constant) => {
                flat.constants.push(constant);
                return Ok(());
            }
        };
        if within.len() > DEEPEST || within.contains(&std::ptr::from_ref(schema)) {
            return self.give_up(place, &format!("is nested more than {DEEPEST} deep, or is defined by itself"));
        }
        if flat.schemas.iter().any(|&known| std::ptr::eq(known, schema)) {
            return Ok(());
        }
        flat.schemas.push(schema);
        flat.constants.extend(schema.get("const"));
        for (keyword, are_constants) in [("enum", true), ("anyOf", false), ("oneOf", false)] {
            flat.choices.extend(schema.get(keyword).and_then(Value::as_array).map(|all| (&all[..], are_constants)));
        }
        let mut parts: Vec<_> = schema.get("allOf").and_then(Value::as_array).into_iter().flatten().collect();
        if let Some(reference) = schema.get("$ref") {
            self.spend(breadth(reference), place)?;
            match reference.as_str().and_then(|reference| self.resolve(reference)) {
                Some(target) => parts.insert(0, target),
                None => self.give_up(place, "has a `$ref` to something that is not in the schema")?,
            }
        }
        within.push(schema);
        parts.into_iter().try_for_each(|part| self.gather(Demand::Schema(part), flat, place, within))?;
        within.pop();
        Ok(())
    }

    /// Adds the kinds of each way to make the choices that are open.
    fn choose(&mut self, mut flat: Flat<'a>, place: &Place, made: usize, kinds: &mut Vec<Kind>) -> Result<(), String> {
        if flat.impossible {
            return Ok(());
        }
        let Some((alternatives, are_constants)) = flat.choices.pop() else { return self.typed(&flat, place, kinds) };
        if made > DEEPEST {
            self.give_up(place, &format!("has choices that are nested more than {DEEPEST} deep"))?;
            return self.typed(&flat, place, kinds);
        }
        for alternative in alternatives {
            let mut flat = flat.clone();
            let demand = if are_constants { Demand::Constant(alternative) } else { Demand::Schema(alternative) };
            self.gather(demand, &mut flat, place, &mut Vec::new())?;
            self.choose(flat, place, made + 1, kinds)?;
        }
        Ok(())
    }

    fn typed(&mut self, flat: &Flat<'a>, place: &Place, kinds: &mut Vec<Kind>) -> Result<(), String> {
        let read = ["type", "required", "properties", "patternProperties", "format", "pattern"];
        let read = read.into_iter().flat_map(|keyword| flat.all(keyword)).chain(flat.constants.iter().copied());
        self.spend(LOOK_UPS * flat.schemas.len() + read.map(breadth).sum::<usize>(), place)?;
        let trivial = |value: &Value| *value == false || *value == 0;
        for keyword in BEYOND_REACH.into_iter().filter(|keyword| !flat.all(keyword).all(trivial)) {
            self.give_up(place, &format!("has `{keyword}`, which cannot be enforced"))?;
        }
        let types = self.types(flat, place)?;
        let mut scalars = Vec::new();
        for &name in &types {
            match name {
                "null" => scalars.push(Kind::Literal(Value::Null)),
                "boolean" => scalars.extend([true, false].map(|value| Kind::Literal(value.into()))),
                "integer" if types.contains(&"number") => {}
                "integer" | "number" => scalars.push(Kind::Number(self.number(flat, place, name == "integer")?)),
                "string" => scalars.push(Kind::Text(self.text(flat, place)?)),
                "array" if flat.constants.iter().all(|constant| constant.is_array()) => {
                    kinds.push(Kind::Array(self.array(flat, place)?));
                }
                "object" if flat.constants.iter().all(|constant| constant.is_object()) => {
                    kinds.push(Kind::Object(self.object(flat, place)?));
                }
                _ => {}
            }
        }
        match flat.constants.first() {
            None => kinds.extend(scalars),
            Some(&constant) if scalars.iter().any(|kind| kind.contains_scalar(constant)) => {
                let literal = Kind::Literal(constant.clone());
                kinds.extend(flat.constants.iter().all(|other| literal.contains_scalar(other)).then_some(literal));
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn types(&self, flat: &Flat<'a>, place: &Place) -> Result<Vec<&'static str>, String> {
        let mut types = TYPES.to_vec();
        for given in flat.all("type") {
            let names = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
            // Gemini's clients write the types in capitals.
            let known = |name: &Value| {
                let name = if name.is_null() { "null" } else { name.as_str()? };
                TYPES.into_iter().find(|kind| kind.eq_ignore_ascii_case(name))
            };
            match names.iter().map(known).collect::<Option<Vec<_>>>() {
                Some(names) => {
                    types.retain(|&kind| names.contains(&kind) || kind == "integer" && names.contains(&"number"))
                }
                None => self.give_up(place, "has an unknown `type`")?,
            }
        }
        if self.rigour == Rigour::Strict && !flat.has(&["type"]) && flat.constants.is_empty() {
            let hints: [(_, &[_]); 4] = [
                ("object", &["properties", "additionalProperties", "required"]),
                ("array", &["items", "prefixItems", "minItems", "maxItems"]),
                ("string", &["pattern", "minLength", "maxLength", "format"]),
                ("number", &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
            ];
            if let Some(&(name, _)) = hints.iter().find(|(_, keywords)| flat.has(keywords)) {
                types = vec![name];
            }
        }
        Ok(types)
    }

    fn number(&mut self, flat: &Flat<'a>, place: &Place, integer: bool) -> Result<Number, String> {
        // The tightest bound, where `sign` points inwards.
        let bound = |inclusive: &str, exclusive: &str, sign: f64| {
            let of_schema = |schema: &&Map<String, Value>| {
                let at = |keyword: &str| schema.get(keyword).and_then(Value::as_f64);
                // Draft 4 has a switch in place of a second number.
                let switched = schema.get(exclusive).is_some_and(|switch| *switch == true);
                [(at(inclusive), switched), (at(exclusive), true)]
            };
            let bounds = flat.schemas.iter().flat_map(of_schema);
            let bounds = bounds.filter_map(|(at, exclusive)| Some(Bound { at: at?, exclusive }));
            bounds.max_by(|one, other| {
                (one.at * sign).total_cmp(&(other.at * sign)).then(one.exclusive.cmp(&other.exclusive))
            })
        };
        let (least, most) = (bound("minimum", "exclusiveMinimum", 1.0), bound("maximum", "exclusiveMaximum", -1.0));
        let mut number = Number { integer, least, most, step: None };
        for step in flat.all("multipleOf") {
            match step.as_u64().filter(|step| (1..=1000).contains(step)).map(|step| step as u32) {
                Some(step) if number.step.is_none_or(|known| step.is_multiple_of(known)) => number.step = Some(step),
                Some(step) if number.step.is_some_and(|known| known.is_multiple_of(step)) => {}
                _ => self.give_up(place, "has a `multipleOf` that cannot be enforced")?,
            }
        }
        number.integer |= number.step.is_some();
        let Number { least, most, .. } = number.near();
        if flat.constants.is_empty() && (least.is_some() || most.is_some() || number.step.is_some()) {
            self.spend(LEXEME, place)?;
        }
        Ok(number)
    }

    fn text(&mut self, flat: &Flat<'a>, place: &Place) -> Result<Text, String> {
        let mut text = Text { length: self.length(flat, place, ["minLength", "maxLength"])?, ..Text::default() };
        for source in flat.all("pattern") {
            match self.pattern(source.as_str().unwrap_or("("), place)? {
                Some(pattern) => text.patterns.push(pattern),
                None => self.give_up(place, "has a `pattern` that cannot be enforced")?,
            }
        }
        text.format = flat.all("format").find_map(|format| FORMATS.into_iter().find(|known| format == known));
        if flat.constants.is_empty() && !text.is_free() {
            self.spend(LEXEME, place)?;
        }
        Ok(text)
    }

    fn array(&mut self, flat: &Flat<'a>, place: &Place) -> Result<Array, String> {
        let mut length = self.length(flat, place, ["minItems", "maxItems"])?;
        let mut tuples: Vec<(Vec<Demand<'a>>, Option<Demand<'a>>)> = Vec::new();
        for &schema in &flat.schemas {
            let (prefix, rest) = match (schema.get("prefixItems"), schema.get("items")) {
                (Some(Value::Array(prefix)), rest) => (&prefix[..], rest),
                (_, Some(Value::Array(prefix))) => (&prefix[..], schema.get("additionalItems")),
                (_, rest) => (&[][..], rest),
            };
            let rest = rest.filter(|rest| !rest.is_null()).map(Demand::Schema);
            tuples.push((prefix.iter().map(Demand::Schema).collect(), rest));
        }
        for items in flat.constants.iter().filter_map(|constant| constant.as_array()) {
            length.least = length.least.max(items.len());
            tuples.push((items.iter().map(Demand::Constant).collect(), Some(NOTHING)));
        }
        let longest = tuples.iter().map(|(prefix, _)| prefix.len()).max().unwrap_or(0);
        let mut item = |index: usize| {
            let demands = tuples.iter().filter_map(|(prefix, rest)| prefix.get(index).copied().or(*rest));
            self.shape(demands.collect(), place, "/items")
        };
        Ok(Array { length, prefix: (0..longest).map(&mut item).collect::<Result<_, _>>()?, rest: item(longest)? })
    }

    fn object(&mut self, flat: &Flat<'a>, place: &Place) -> Result<Object, String> {
        let constants: Vec<_> = flat.constants.iter().filter_map(|constant| constant.as_object()).collect();
        let required = flat.all("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str);
        let required: Vec<&str> =
            required.chain(constants.iter().flat_map(|one| one.keys().map(String::as_str))).collect();
        let named = flat.all("properties").filter_map(Value::as_object).flat_map(Map::keys).map(String::as_str);
        let (mut names, mut seen): (Vec<&str>, _) = (named.chain(required.iter().copied()).collect(), HashSet::new());
        names.retain(|&name| seen.insert(name));
        let required: HashSet<&str> = required.into_iter().collect();
        names.sort_by_key(|name| !required.contains(name));

        let mut patterns: Vec<Arc<Pattern>> = Vec::new();
        let mut is_known = names.len() <= MOST_PROPERTIES;
        if !is_known {
            self.give_up(place, &format!("is too large: it has more than {MOST_PROPERTIES} properties"))?;
            names.clear();
        }
        for source in flat.all("patternProperties").filter_map(Value::as_object).flat_map(Map::keys) {
            match self.pattern(source, place)? {
                _ if patterns.iter().any(|known| known.source == *source) => {}
                Some(pattern) if patterns.len() < MOST_KEY_PATTERNS => patterns.push(pattern),
                _ => {
                    self.give_up(place, "has `patternProperties` that cannot be enforced")?;
                    is_known = false;
                }
            }
        }
        let any_name =
            |rule: &Value| *rule == true || rule.as_object().is_some_and(|rule| rule.keys().all(|key| key == "type"));
        // Leaving other properties out obeys every rule about their names.
        let is_closed = self.rigour == Rigour::Strict && !flat.all("propertyNames").all(any_name);
        if is_closed && names.is_empty() {
            self.give_up(place, "has `propertyNames`, which cannot be enforced")?;
        }

        // What the value of a key has to match, if the key matches the patterns for which `matches` holds.
        let demands = |name: Option<&str>, matches: &dyn Fn(usize) -> bool| {
            let mut demands = Vec::new();
            for &schema in &flat.schemas {
                let of = |keyword: &str, key: &str| schema.get(keyword)?.get(key);
                let matched = patterns.iter().enumerate().filter(|&(bit, _)| matches(bit));
                let mut own: Vec<_> = matched.filter_map(|(_, one)| of("patternProperties", &one.source)).collect();
                own.extend(name.and_then(|name| of("properties", name)));
                if own.is_empty() && is_known {
                    own.extend(schema.get("additionalProperties").filter(|rest| !rest.is_null()));
                }
                demands.extend(own.into_iter().map(Demand::Schema));
            }
            let fields = constants.iter().map(|&fields| name.and_then(|name| fields.get(name)));
            demands.extend(fields.map(|field| field.map_or(NOTHING, Demand::Constant)));
            demands.extend((is_closed && name.is_none()).then_some(NOTHING));
            demands
        };
        let mut listed = Vec::new();
        for name in names {
            self.spend(LEXEME + name.len() + flat.schemas.len(), place)?;
            let demands = demands(Some(name), &|bit| patterns[bit].matches(name));
            let shape = self.shape(demands, place, &format!("/properties/{name}"))?;
            listed.push(Property { name: name.into(), shape, required: required.contains(name) });
        }
        let mut unlisted = Vec::new();
        for bits in 0..1_usize << patterns.len() {
            self.spend(LEXEME, place)?;
            unlisted.push(self.shape(demands(None, &|bit| bits >> bit & 1 == 1), place, "/additionalProperties")?);
        }
        let unlisted_last = self.rigour == Rigour::Strict && !flat.has(&["additionalProperties", "patternProperties"]);
        Ok(Object { listed, patterns, unlisted, unlisted_last })
    }

    fn length(&self, flat: &Flat<'a>, place: &Place, keywords: [&'static str; 2]) -> Result<Length, String> {
        let counts = |keyword| flat.all(keyword).filter_map(Value::as_f64).map(|count| count as usize);
        let (least, most) = (counts(keywords[0]).max().unwrap_or(0), counts(keywords[1]).min());
        if least > LONGEST_LEAST {
            self.give_up(place, &format!("has a `{}` above {LONGEST_LEAST}", keywords[0]))?;
        }
        Ok(Length { least: least.min(LONGEST_LEAST), most })
    }

    fn pattern(&mut self, source: &'a str, place: &Place) -> Result<Option<Arc<Pattern>>, String> {
        if !self.patterns.contains_key(source) {
            let pattern = Pattern::new(source).map(Arc::new);
            self.spend(4 * LEXEME + pattern.as_ref().map_or(source.len(), |pattern| pattern.whole.len()), place)?;
            self.patterns.insert(source, pattern);
        }
        Ok(self.patterns[source].clone())
    }

    fn resolve(&self, reference: &str) -> Option<&'a Value> {
        self.root.pointer(&percent_encoding::percent_decode_str(reference.strip_prefix('#')?).decode_utf8().ok()?)
    }

    fn give_up(&self, place: &Place, fault: &str) -> Result<(), String> {
        match self.rigour {
            Rigour::Strict => Err(format!("{} {fault}", place.path)),
            Rigour::Loose => Ok(()),
        }
    }

    fn spend(&mut self, work: usize, place: &Place) -> Result<(), String> {
        self.schemas.work += work;
        if self.schemas.work > self.limit {
            return Err(format!("{} makes the request's schemas too large for a grammar", place.path));
        }
        Ok(())
    }
}

/// The work of reading `value`, without the schemas in it.
fn breadth(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(|item| 1 + item.as_str().map_or(0, str::len)).sum(),
        Value::Object(fields) => fields.keys().map(|name| 1 + name.len()).sum(),
        _ => 0,
    }
}
