//! Mounts a drive again when its server dies.

use std::io::ErrorKind;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{anyhow, ensure};

use super::point::Point;
use super::server::Server;
use super::{Drives, Error, Mount, lock};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

impl Drives {
    /// Replaces the mount if its server dies, and forgets it if someone unmounts it. Until it is
    /// replaced, the dead mount keeps programs from writing to the directory beneath.
    pub(super) fn watch(self: &Arc<Self>, server: Server) {
        let drives = self.clone();
        thread::spawn(move || {
            server.process.wait_for_exit();
            // One that dies at once is not restarted in a tight loop.
            thread::sleep(FIRST_PAUSE.saturating_sub(server.age()));
            drives.keep_replacing(&server);
        });
    }

    fn keep_replacing(self: &Arc<Self>, server: &Server) {
        let attempt = || {
            let _changing = self.changing.take(server.path());
            self.replace(server)
        };
        let mut pause = FIRST_PAUSE;
        while let Err(error) = attempt() {
            let path = &server.mount.mount_path;
            tracing::warn!("cannot replace the dead mount {path}: {error:#}");
            thread::sleep(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// The caller has the turn of its path.
    fn replace(self: &Arc<Self>, server: &Server) -> anyhow::Result<()> {
        let known = lock(&self.servers).iter().find(|it| *it == server).cloned();
        let Some(server) = known else {
            return Ok(());
        };
        let point = match server.is_displaced {
            true => self.vacant_point(&server)?,
            false => server.point(),
        };
        match point {
            Some(point) => Ok(self.restart(server.current_mount(), point, &server)?),
            None if server.is_out_of_reach() => Err(anyhow!("another mount is in the way")),
            None => {
                self.forget(&server);
                Ok(())
            }
        }
    }

    /// Takes a dead server's place, and brings back the drives that were mounted inside its own.
    pub(super) fn restart(
        self: &Arc<Self>,
        mount: Mount,
        point: Point,
        dead: &Server,
    ) -> Result<(), Error> {
        let mut inner = Vec::new();
        for server in lock(&self.servers).iter_mut().skip_while(|it| *it != dead) {
            if server == dead {
                server.note_path();
            } else if server.path().starts_with(&point.path) {
                server.note_path();
                server.is_displaced = true;
                inner.push(server.clone());
            }
        }
        self.start(mount, point, Some(dead))?;
        for server in inner.into_iter().filter(|it| self.replace(it).is_err()) {
            let drives = self.clone();
            thread::spawn(move || drives.keep_replacing(&server));
        }
        Ok(())
    }

    /// Where a displaced drive was. None if that is gone, or has been taken.
    fn vacant_point(&self, server: &Server) -> anyhow::Result<Option<Point>> {
        let path = server.path();
        let is_awaited = |outer: &Server| outer.is_displaced && path.starts_with(outer.path());
        let must_wait = (lock(&self.servers).iter().take_while(|it| *it != server)).any(is_awaited);
        ensure!(!must_wait, "the drive around it is not back yet");
        match Point::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            point => {
                Ok(Some(point?).filter(|it| it.path == path && (!it.is_mount() || it.is_dead())))
            }
        }
    }
}
