//! Prepares a chain to be an overlay's lower layer, in place of restoring it.

use std::os::fd::OwnedFd;

use super::{Target, indexed, support};
use crate::tree::Tree;
use crate::xattrs::escape_nested;
use crate::{Chain, Excludes, Progress, Result};

/// An xattr has to fit one block of the upper layer's filesystem.
const LONGEST_REDIRECT: usize = 2000;

/// Makes the chain's tree fit to serve as the layer under the empty `upper`, in an overlay with
/// `metacopy=on`.
///
/// An overlay breaks a lower layer's hard link when one name is written to. So each group of links
/// is made in `upper` as one inode without data, which leads to the layer below until it is written.
pub fn prepare_layer(chain: &mut Chain, upper: OwnedFd, excludes: Excludes) -> Result<()> {
    let target = Target::mounted(upper, excludes);
    support::check(&chain.tree, &target, true)?;
    indexed::admit(&mut chain.tree, &target);
    let tree = &mut chain.tree;
    let mut linked = vec![false; tree.entries.len()];
    for (at, entry) in tree.entries.iter_mut().enumerate() {
        if let Some(rare) = &mut entry.rare {
            rare.xattrs
                .iter_mut()
                .for_each(|(name, _)| *name = escape_nested(name));
            if let Some(first) = rare.link_to {
                (linked[at], linked[first as usize]) = (true, true);
            }
        }
    }
    let mut links = match linked.contains(&true) {
        true => tree.clone(),
        false => Tree {
            entries: tree.entries[..1].to_vec(),
        },
    };
    links.retain(linked);
    for at in 0..links.entries.len() {
        let redirect = [b"/", &links.path(at)[..]].concat();
        let entry = &mut links.entries[at];
        if entry.stored_len() > 0 && redirect.len() <= LONGEST_REDIRECT {
            let rare = entry.rare_mut();
            rare.extents = Some(Vec::new());
            rare.xattrs.extend([
                (b"trusted.overlay.metacopy".into(), Vec::new()),
                (b"trusted.overlay.redirect".into(), redirect),
            ]);
        }
    }
    indexed::apply(
        &chain.archives,
        &links,
        &target,
        &Progress::default(),
        false,
    )
}
