//! The nodes that the kernel refers to, and the names under which it knows them.
//!
//! Other mounts change the store behind this table, so a name here is a guess to be checked.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::store::{Errno, Node, ROOT, Result};

/// How long the kernel trusts the names and attributes of a store that others change.
pub const TRUST: Duration = Duration::from_secs(1);

/// The kernel keeps nodes until it is short of memory itself, and each costs some here.
const MOST_NODES: usize = 65_536;

pub type Name = Arc<OsStr>;

struct Slot<T> {
    data: T,
    references: u64,
    /// The last is the one most recently confirmed.
    names: Vec<(Node, Name)>,
    children: HashMap<Name, Node>,
    /// When a name was last found to have gone without the kernel knowing.
    lost_name: Option<Instant>,
    /// Another file has taken a name of its, since it was last seen.
    is_replaced: bool,
}

impl<T> Slot<T> {
    fn new(data: T) -> Box<Self> {
        let names = Vec::with_capacity(1);
        Box::new(Self {
            data,
            references: 0,
            names,
            children: HashMap::new(),
            lost_name: None,
            is_replaced: false,
        })
    }
}

/// Every request finds several nodes. Names, which programs choose, keep the stronger hash.
pub struct Nodes<T>(foldhash::HashMap<Node, Box<Slot<T>>>);

impl<T> Nodes<T> {
    pub fn new(root: T) -> Self {
        Self(HashMap::from_iter([(ROOT, Slot::new(root))]))
    }

    pub fn get(&self, node: Node) -> Option<&T> {
        self.0.get(&node).map(|slot| &slot.data)
    }

    pub fn get_mut(&mut self, node: Node) -> Option<&mut T> {
        self.0.get_mut(&node).map(|slot| &mut slot.data)
    }

    pub fn child(&self, parent: Node, name: &OsStr) -> Option<Node> {
        self.0.get(&parent)?.children.get(name).copied()
    }

    /// The name most likely to be right.
    pub fn name(&self, node: Node) -> Option<(Node, Name)> {
        self.0.get(&node)?.names.last().cloned()
    }

    /// The names that lead from the root to `node`, each after a slash.
    pub fn path(&self, mut node: Node) -> Option<Vec<u8>> {
        let mut path = Vec::with_capacity(256);
        // Outdated names can form a circle.
        for _ in 0..self.0.len() {
            if node == ROOT {
                path.reverse();
                return Some(path);
            }
            let (parent, name) = self.0.get(&node)?.names.last()?;
            path.extend(name.as_encoded_bytes().iter().rev().chain(b"/"));
            node = *parent;
        }
        None
    }

    /// Counts a reference to `node`, which was just seen at this name.
    pub fn refer(
        &mut self,
        node: Node,
        parent: Node,
        name: &OsStr,
        data: impl FnOnce() -> T,
    ) -> &mut T {
        self.0.entry(node).or_insert_with(|| Slot::new(data()));
        self.bind(node, parent, name);
        let slot = self.0.get_mut(&node).expect("inserted above");
        slot.references += 1;
        &mut slot.data
    }

    fn bind(&mut self, node: Node, parent: Node, name: &OsStr) {
        let name = match self
            .0
            .get(&parent)
            .and_then(|slot| slot.children.get_key_value(name))
        {
            Some((known, &child)) if child == node => known.clone(),
            _ => {
                if let Some(former) = self.lose(parent, name) {
                    self.note_replacement(former);
                }
                let name = Name::from(name);
                if let Some(slot) = self.0.get_mut(&parent) {
                    slot.children.insert(name.clone(), node);
                }
                name
            }
        };
        if let Some(slot) = self.0.get_mut(&node) {
            slot.names
                .retain(|known| known.0 != parent || known.1 != name);
            slot.names.push((parent, name));
            slot.is_replaced = false;
        }
    }

    pub fn note_replacement(&mut self, node: Node) {
        if let Some(slot) = self.0.get_mut(&node) {
            slot.is_replaced = true;
        }
    }

    /// The name to try next. With none left, `EEXIST` if another file has taken one, else `ESTALE`.
    /// The kernel may go on using the old name, so that answer must not depend on who asked first.
    pub fn name_to_try(&self, node: Node) -> Result<(Node, Name)> {
        self.name(node).ok_or_else(|| match self.0.get(&node) {
            Some(slot) if slot.is_replaced => Errno::EXIST,
            _ => Errno::STALE,
        })
    }

    /// Drops a name that the kernel has removed itself.
    pub fn unbind(&mut self, parent: Node, name: &OsStr) -> Option<Node> {
        let node = self.0.get_mut(&parent)?.children.remove(name)?;
        self.0
            .get_mut(&node)?
            .names
            .retain(|known| known.0 != parent || *known.1 != *name);
        Some(node)
    }

    /// Drops a name that another mount has removed.
    pub fn lose(&mut self, parent: Node, name: &OsStr) -> Option<Node> {
        let node = self.child(parent, name)?;
        self.disown(node, parent, name);
        Some(node)
    }

    /// Records that `node` is not at this name, whatever else may be.
    pub fn disown(&mut self, node: Node, parent: Node, name: &OsStr) {
        if self.child(parent, name) == Some(node) {
            self.unbind(parent, name);
        }
        if let Some(slot) = self.0.get_mut(&node) {
            slot.names
                .retain(|known| known.0 != parent || *known.1 != *name);
            slot.lost_name = Some(Instant::now());
        }
    }

    pub fn rename(&mut self, from: (Node, &OsStr), to: (Node, &OsStr), exchange: bool) {
        let moved = self.unbind(from.0, from.1);
        let replaced = self.unbind(to.0, to.1);
        if let Some(node) = moved {
            self.bind(node, to.0, to.1);
        }
        if let Some(node) = replaced.filter(|_| exchange) {
            self.bind(node, from.0, from.1);
        }
    }

    /// A request names a node and no path, so with several names it may have come by any of them.
    pub fn has_doubtful_name(&self, node: Node) -> bool {
        self.0.get(&node).is_some_and(|slot| {
            slot.names.len() > 1
                || slot
                    .lost_name
                    .is_some_and(|when| when.elapsed() < 2 * TRUST)
        })
    }

    /// Some nodes to be rid of, if there are too many.
    pub fn surplus(&self) -> Vec<Node> {
        let leaves = self.0.iter().filter(|(_, slot)| slot.children.is_empty());
        leaves
            .map(|(&node, _)| node)
            .take(self.0.len().saturating_sub(MOST_NODES))
            .collect()
    }

    pub fn forget(&mut self, node: Node, references: u64) {
        let Some(slot) = self.0.get_mut(&node) else {
            return;
        };
        slot.references = slot.references.saturating_sub(references);
        if slot.references == 0 && node != ROOT {
            for (parent, name) in std::mem::take(&mut slot.names) {
                self.disown(node, parent, &name);
            }
            self.0.remove(&node);
        }
    }
}
