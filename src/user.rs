//! The workload user.

mod accounts;
mod owners;

use std::io;
use std::marker::PhantomData;

use accounts::Accounts;
use anyhow::{Context, bail};
pub use owners::Owners;
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

/// While this lives, the kernel treats the thread, and any thread it starts, as the user.
pub struct Acting {
    own: (Uid, Gid, Vec<Gid>),
    // Credentials belong to a thread, so this must not cross an await.
    _not_send: PhantomData<*const ()>,
}

fn accounts(path: &str) -> Accounts {
    Accounts::parse(&std::fs::read(path).unwrap_or_default())
}

impl User {
    /// Looks up `name|uid[:group|gid]`.
    pub fn lookup(spec: &str) -> anyhow::Result<Self> {
        let (users, groups) = (accounts(PASSWD), accounts(GROUP));
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let uid = users.id(name);
        let uid = uid.with_context(|| format!("no user {name:?} in /etc/passwd"))?;
        if uid == 0 {
            bail!("the workload user cannot be root; leave --user out instead");
        }
        let field = |index: usize| users.field(name, index);
        let gid = match group {
            "" => field(3).and_then(|gid| gid.parse().ok()).unwrap_or(uid),
            _ => (groups.id(group)).with_context(|| format!("no group {group:?} in /etc/group"))?,
        };
        let name = field(0).unwrap_or_else(|| uid.to_string());
        let memberships = groups.with_member(&name).filter(|id| *id != gid);
        let user = Self {
            groups: [gid].into_iter().chain(memberships).collect(),
            home: field(5).unwrap_or_else(|| "/".into()),
            name,
            uid,
            gid,
        };
        let trial = user.act().map(drop);
        trial.with_context(|| format!("cannot switch to user {spec}; --user needs root"))?;
        Ok(user)
    }

    pub fn ids(&self) -> (Uid, Gid, Vec<Gid>) {
        let groups = self.groups.iter().copied().map(Gid::from_raw).collect();
        (Uid::from_raw(self.uid), Gid::from_raw(self.gid), groups)
    }

    /// Changes the effective ids, which also suspends every capability. Start no pool thread and
    /// no process meanwhile: it would stay the user.
    pub fn act(&self) -> io::Result<Acting> {
        let (uid, gid, groups) = self.ids();
        let own = (geteuid(), getegid(), getgroups()?);
        set_thread_groups(&groups)?;
        let acting = Acting {
            own,
            _not_send: PhantomData,
        };
        set_thread_res_gid(None, gid, None)?;
        set_thread_res_uid(None, uid, None)?;
        Ok(acting)
    }
}

impl Drop for Acting {
    fn drop(&mut self) {
        let (uid, gid, groups) = &self.own;
        set_thread_res_uid(None, *uid, None)
            .and_then(|()| set_thread_res_gid(None, *gid, None))
            .and_then(|()| set_thread_groups(groups))
            .expect("a thread may always return to its saved ids");
    }
}
