//! Telling the process that made something from a child that inherited it.

/// A forked child shares its parent's NIC objects, so it must neither use nor destroy them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Creator(u32);

impl Creator {
    pub(crate) fn here() -> Self {
        Self(std::process::id())
    }

    pub(crate) fn is_forked(self) -> bool {
        self.0 != std::process::id()
    }
}
