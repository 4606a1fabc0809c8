//! Jobs under a real `mpirun`. Each test starts itself again as the ranks.
//!
//! `MPIRUN` is the launcher's command line, if it is not a plain `mpirun`.

mod application;
mod ending;
mod launch;
mod operations;
mod silent_peer;
mod stand_in;
mod surroundings;
