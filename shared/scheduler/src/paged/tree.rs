//! The prefix tree. A node is one full page, keyed by its tokens, pictures and adapters. A checkpoint hangs from the
//! last full page before it. A page is of no use without a checkpoint at or below it, so every leaf has one.

use std::collections::BTreeMap;

use crate::checkpoints::Checkpoint;
use crate::sequence::{Excerpt, Sequence};
use crate::step::{CopyId, Page};
use crate::stored::Saved;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(usize);

const ROOT: NodeId = NodeId(0);

/// Where a node's cells are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tier {
    /// The root has none, and a new node none yet.
    #[default]
    Nowhere,
    Device(Page),
    Host(CopyId),
}

#[derive(Default)]
struct Node {
    parent: NodeId,
    cells: Excerpt,
    tier: Tier,
    children: Vec<NodeId>,
    checkpoints: Vec<CopyId>,
}

/// A checkpoint in the tree.
pub struct Entry {
    pub checkpoint: Checkpoint,
    /// A copy of the page that it ends in, unless that is full. So no shared page is ever written.
    pub last_page: Option<CopyId>,
    /// The last step at which it was saved or started from.
    pub used: u64,
    node: NodeId,
    /// The cells after its node's.
    tail: Excerpt,
}

/// What the tree has of a prompt.
#[derive(Default)]
pub struct Found {
    /// The checkpoints on its way, in order of length.
    pub checkpoints: Vec<Checkpoint>,
    /// The full pages before the last of those.
    pub path: Vec<NodeId>,
    /// The cells that are the same.
    pub seen: usize,
}

pub struct Tree {
    page_cells: usize,
    nodes: Vec<Node>,
    vacant: Vec<NodeId>,
    /// By their states.
    entries: BTreeMap<CopyId, Entry>,
}

impl Tree {
    pub fn new(page_cells: usize) -> Self {
        Self { page_cells, nodes: vec![Node::default()], vacant: Vec::new(), entries: BTreeMap::new() }
    }

    pub fn tier(&self, node: NodeId) -> Tier {
        self.nodes[node.0].tier
    }

    pub fn set_tier(&mut self, node: NodeId, tier: Tier) {
        self.nodes[node.0].tier = tier;
    }

    /// The first of a node's cells.
    pub fn start(&self, node: NodeId) -> usize {
        self.nodes[node.0].cells.cells().start
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn entry(&mut self, state: CopyId) -> &mut Entry {
        self.entries.get_mut(&state).expect("a slot lists only checkpoints that are in the tree")
    }

    pub fn contains(&self, state: CopyId) -> bool {
        self.entries.contains_key(&state)
    }

    pub fn saved(&self, state: CopyId) -> Saved<CopyId> {
        let Entry { checkpoint, last_page, .. } = self.entries[&state];
        Saved { place: checkpoint.place, state, last_page }
    }

    /// The full pages before a checkpoint.
    pub fn path(&self, state: CopyId) -> Vec<NodeId> {
        let upwards = std::iter::successors(Some(self.entries[&state].node), |node| Some(self.nodes[node.0].parent));
        let mut path: Vec<_> = upwards.take_while(|&node| node != ROOT).collect();
        path.reverse();
        path
    }

    /// The cells before a checkpoint.
    pub fn sequence(&self, state: CopyId) -> Sequence {
        let pages = self.path(state).into_iter().map(|node| &self.nodes[node.0].cells);
        Sequence::join(pages.chain([&self.entries[&state].tail]))
    }

    /// Follows a prompt for at most `most` cells.
    pub fn find(&self, prompt: &Sequence, most: usize) -> Found {
        let (mut found, mut node) = (Found::default(), Some(ROOT));
        while let Some(Node { children, checkpoints, .. }) = node.map(|node| &self.nodes[node.0]) {
            let mut follows = |excerpt: &Excerpt| {
                let end = prompt.agrees_until(excerpt).min(most);
                found.seen = found.seen.max(end);
                end == excerpt.cells().end
            };
            let entries = checkpoints.iter().map(|state| &self.entries[state]);
            found.checkpoints.extend(entries.filter(|entry| follows(&entry.tail)).map(|entry| entry.checkpoint));
            node = children.iter().copied().find(|child| follows(&self.nodes[child.0].cells));
            found.path.extend(node);
        }
        found.checkpoints.sort_by_key(|checkpoint| checkpoint.place.length);
        found.path.truncate(found.checkpoints.last().map_or(0, |last| last.place.length / self.page_cells));
        found
    }

    /// The nodes of the full pages among a sequence's first `length` cells, which are made where they are missing. A
    /// checkpoint at `length` must follow.
    pub fn grow(&mut self, sequence: &Sequence, length: usize) -> Vec<NodeId> {
        let mut path = Vec::with_capacity(length / self.page_cells);
        for end in (self.page_cells..=length).step_by(self.page_cells) {
            let parent = path.last().copied().unwrap_or(ROOT);
            let mut children = self.nodes[parent.0].children.iter().copied();
            let known = children.find(|child| sequence.agrees_until(&self.nodes[child.0].cells) == end);
            path.push(known.unwrap_or_else(|| self.add_node(parent, sequence.excerpt(end - self.page_cells..end))));
        }
        path
    }

    fn add_node(&mut self, parent: NodeId, cells: Excerpt) -> NodeId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            NodeId(self.nodes.len() - 1)
        });
        self.nodes[id.0] = Node { parent, cells, ..Node::default() };
        self.nodes[parent.0].children.push(id);
        id
    }

    /// The checkpoint of a sequence at `length`, to which `path` leads, if there is one.
    pub fn checkpoint_at(&self, path: &[NodeId], sequence: &Sequence, length: usize) -> Option<CopyId> {
        self.nodes[path.last().unwrap_or(&ROOT).0].checkpoints.iter().copied().find(|state| {
            let tail = &self.entries[state].tail;
            tail.cells().end == length && sequence.agrees_until(tail) == length
        })
    }

    pub fn add(&mut self, path: &[NodeId], sequence: &Sequence, checkpoint: Checkpoint, last_page: Option<CopyId>) {
        let node = path.last().copied().unwrap_or(ROOT);
        let tail = sequence.excerpt(path.len() * self.page_cells..checkpoint.place.length);
        self.nodes[node.0].checkpoints.push(checkpoint.state);
        self.entries.insert(checkpoint.state, Entry { checkpoint, last_page, used: 0, node, tail });
    }

    /// Takes a checkpoint out, and gives the tiers of the pages that only it had a use for.
    pub fn remove(&mut self, state: CopyId) -> (Entry, Vec<Tier>) {
        let entry = self.entries.remove(&state).expect("a checkpoint is removed once");
        let (mut id, mut tiers) = (entry.node, Vec::new());
        self.nodes[id.0].checkpoints.retain(|&other| other != state);
        while id != ROOT && self.nodes[id.0].children.is_empty() && self.nodes[id.0].checkpoints.is_empty() {
            let Node { parent, tier, .. } = std::mem::take(&mut self.nodes[id.0]);
            self.nodes[parent.0].children.retain(|&child| child != id);
            self.vacant.push(id);
            tiers.push(tier);
            id = parent;
        }
        (entry, tiers)
    }

    /// Whether another conversation may part from this one after its checkpoint `index`, and before its next.
    pub fn branches_after(&self, own: &[Checkpoint], index: usize) -> bool {
        let first = &self.entries[&own[index].state];
        let has_others = |node: &Node| {
            let mut others = node.checkpoints.iter().filter(|&&state| own.iter().all(|it| it.state != state));
            others.any(|state| self.entries[state].checkpoint.place.length > own[index].place.length)
        };
        let Some(next) = own.get(index + 1) else {
            let node = &self.nodes[first.node.0];
            return !node.children.is_empty() || has_others(node);
        };
        let below = |&id: &NodeId| (id != first.node).then(|| self.nodes[id.0].parent);
        let mut way = std::iter::successors(Some(self.entries[&next.state].node), below).map(|id| &self.nodes[id.0]);
        way.any(|node| node.children.len() > 1 || has_others(node))
    }
}
