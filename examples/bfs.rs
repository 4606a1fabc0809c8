//! A breadth-first search of a graph that is spread over all PEs.
//!
//! `cargo run --example bfs` runs four threads as PEs. Under a launcher, each process is one.
//!
//! Vertex `v` is number `v / pes` of PE `v % pes`. For each level, the PEs send the neighbours of
//! their frontiers to those vertices' owners, who keep the ones that are new.

use std::collections::VecDeque;

use bytemuck::{Pod, Zeroable};
use farput::{Context, Job, Reduction, Result, Symmetric};

const VERTICES: usize = 20_000;
const DEGREE: usize = 3;
const ROOT: usize = 1;

/// How a vertex was reached. A level of 0 says that it was not.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Visit {
    vertex: usize,
    parent: usize,
    level: usize,
}

/// The graph is computed, where a real one would be loaded.
fn neighbours(vertex: usize) -> [usize; DEGREE] {
    [7 * vertex + 3, vertex * vertex + 1, vertex / 2].map(|other| other % VERTICES)
}

/// Fills in each PE's part of `visits`, and returns how many vertices were reached.
fn search(pe: Context<'_>, visits: &Symmetric<'_, Visit>) -> Result<usize> {
    let (world, pes, own) = (pe.team_world(), pe.size(), pe.local(visits)?);
    let root = Visit { vertex: ROOT, parent: ROOT, level: 1 };
    let mut arrived = Vec::from_iter((ROOT % pes == pe.pe()).then_some(root));
    let mut reached = 0;
    loop {
        let (mut outgoing, mut frontier) = (vec![Vec::new(); pes], 0);
        for visit in arrived.iter().filter(|visit| own[visit.vertex / pes].load().level == 0) {
            own[visit.vertex / pes].store(*visit);
            frontier += 1;
            for vertex in neighbours(visit.vertex) {
                let next = Visit { vertex, parent: visit.vertex, level: visit.level + 1 };
                outgoing[vertex % pes].push(next);
            }
        }
        let frontier = pe.reduce_value(&world, frontier, Reduction::Sum)?;
        if frontier == 0 {
            return Ok(reached);
        }
        reached += frontier;
        let (sent, mut received) = (Vec::from_iter(outgoing.iter().map(Vec::len)), vec![0; pes]);
        arrived.resize(frontier * DEGREE, Visit::zeroed());
        let count = pe.alltoallv(&world, &mut arrived, &mut received, &outgoing.concat(), &sent)?;
        arrived.truncate(count);
    }
}

fn serial_levels() -> Vec<usize> {
    let (mut levels, mut queue) = (vec![0; VERTICES], VecDeque::from([(ROOT, 1)]));
    while let Some((vertex, level)) = queue.pop_front() {
        if levels[vertex] == 0 {
            levels[vertex] = level;
            queue.extend(neighbours(vertex).map(|next| (next, level + 1)));
        }
    }
    levels
}

fn run(job: &Job) -> Result<()> {
    let (pe, pes) = (job.context(), job.context().size());
    let visits = pe.alloc_zeroed::<Visit>(VERTICES.div_ceil(pes))?;
    let reached = search(pe, &visits)?;
    if pe.pe() == 0 {
        let places = Vec::from_iter((0..VERTICES).map(|vertex| (vertex % pes, vertex / pes)));
        let mut all = vec![Visit::zeroed(); VERTICES];
        pe.gather(&mut all, &visits, &places)?;
        assert!(all.iter().map(|visit| visit.level).eq(serial_levels()));
        for visit in all.iter().filter(|visit| visit.level > 1) {
            assert!(neighbours(visit.parent).contains(&visit.vertex));
            assert_eq!(all[visit.parent].level + 1, visit.level);
        }
        println!("verified: {pes} PEs reached {reached} of {VERTICES} vertices");
    }
    pe.free(visits)
}

fn main() -> Result<()> {
    let job = Job::start()?;
    if job.context().size() == 1 {
        return farput::spawn(4, run).map(drop);
    }
    run(&job)?;
    job.finish()
}
