//! Tests that change the network or the process's rights. They run only in the throw-away machine
//! of `scripts/with-soft-roce`.

use std::process::Command;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use farput::{Builder, Compare, CoreError, Job, Result, ThreadSeat};
use farput_backend_ibverbs::Port;

use super::builder;

fn configure(script: &str) {
    assert!(std::env::var_os("SOFT_ROCE_GUEST").is_some(), "run this with scripts/with-soft-roce");
    assert!(Command::new("bash").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Two Soft-RoCE devices at the ends of a cable.
struct Cable;

impl Cable {
    fn new() -> Self {
        configure(
            "ip link add left address 02:00:00:00:00:01 type veth peer right address 02:00:00:00:00:02
            for end in left:1 right:2; do
                echo 1 >/proc/sys/net/ipv4/conf/${end%:*}/accept_local
                ip address add 198.51.100.${end#*:}/24 dev ${end%:*}
                ip link set ${end%:*} up
                rdma link add rxe_${end%:*} type rxe netdev ${end%:*}
            done",
        );
        Self::deliver_to("02:00:00:00:00:02");
        configure(
            "ip neighbour replace 198.51.100.1 lladdr 02:00:00:00:00:01 dev right nud permanent",
        );
        let ready = |port: &&Port| {
            port.active && port.gids.iter().any(|g| g.address.to_ipv4_mapped().is_some())
        };
        while Port::all().iter().filter(ready).count() < 3 {
            std::thread::sleep(Duration::from_millis(50));
        }
        Self
    }

    fn deliver_to(address: &str) {
        configure(&format!(
            "ip neighbour replace 198.51.100.2 lladdr {address} dev left nud permanent"
        ));
    }

    /// Packets still leave without an error, and are lost.
    fn cut(&self) {
        Self::deliver_to("02:00:00:00:00:99");
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        configure("rdma link delete rxe_left; rdma link delete rxe_right; ip link delete left");
    }
}

/// Runs a PE on each end of the cable.
fn on_both_ends<T: Send>(builder: &Builder, pe: impl Fn(Result<Job>) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let ends = ThreadSeat::group(2).into_iter().zip(["rxe_left", "rxe_right"]);
        let start = |(seat, nic)| {
            scope.spawn({
                let (builder, pe) = (builder.clone().nic(nic), &pe);
                move || pe(builder.start_in_seat(seat))
            })
        };
        let threads: Vec<_> = ends.map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_cut_link_is_an_error_that_names_the_peer_for_sender_and_waiter_and_at_start() {
    const LIMIT: Duration = Duration::from_millis(2200);
    let (cable, gate, builder) = (Cable::new(), Barrier::new(2), builder().link_timeout(LIMIT));
    let outcomes = on_both_ends(&builder, |job| {
        let job = job.unwrap();
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1).unwrap();
        assert_eq!(pe.fetch_add(word.at(0), 1, 1 - pe.pe()), Ok(0));
        pe.barrier_all().and_then(|()| pe.quiet()).unwrap();
        if gate.wait().is_leader() {
            cable.cut();
        }
        gate.wait();
        let start = Instant::now();
        let outcome = match pe.pe() {
            0 => pe.g(word.at(0), 1).map(drop),
            _ => pe.wait_until(word.at(0), Compare::Eq, 7).map(drop),
        };
        println!("PE {} noticed after {:?}", pe.pe(), start.elapsed());
        // Neither PE leaves first, or the other would learn of it from the liveness sockets and not
        // from the NIC.
        gate.wait();
        outcome
    });
    assert_eq!(outcomes, [1, 0].map(|pe| Err(CoreError::PeerFailed { pe })));

    let told = on_both_ends(&builder, |job| job.unwrap_err().to_string());
    assert!(told[0].starts_with("PE 1 does not answer from rxe_left:1"), "{told:?}");
    assert!(told[1].starts_with("PE 0 does not answer from rxe_right:1"), "{told:?}");
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn of_several_gids_a_routable_one_is_chosen_and_a_setting_overrides_it() -> Result<()> {
    configure(
        "ip address add 192.0.2.2/24 dev roce0
        until grep -qs c000:0202 /sys/class/infiniband/rxe0/ports/1/gids/2; do sleep 0.1; done",
    );
    let chosen = |gid_index| {
        let mut options = farput_backend_ibverbs::Options::default();
        options.gid_index = gid_index;
        Port::choose(&options).unwrap().to_string()
    };
    assert_eq!(Port::all()[0].gids.len(), 3);
    assert_eq!(chosen(None), "rxe0:1, RoCE, up, MTU 4096, GID 1 (192.0.2.1, RoCE v2)");
    assert_eq!(chosen(Some(2)), "rxe0:1, RoCE, up, MTU 4096, GID 2 (192.0.2.2, RoCE v2)");
    builder().gid_index(2).spawn(2, |job| job.context().barrier_all())?;
    let refusal = builder().gid_index(9).start().unwrap_err().to_string();
    assert!(refusal.contains("has no GID 9: change FARPUT_GID_INDEX"), "{refusal}");
    configure("ip address delete 192.0.2.2/24 dev roce0");
    Ok(())
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_low_locked_memory_limit_is_named_with_a_need_that_is_enough() {
    const NAME: &str = "guest::a_low_locked_memory_limit_is_named_with_a_need_that_is_enough";
    if std::env::var_os("UNDER_LIMIT").is_some() {
        return println!(
            "{}",
            builder().start().map_or_else(|e| e.to_string(), |_| "started".into())
        );
    }
    configure(":");
    let start_under = |limit: u64| {
        let output = Command::new("prlimit")
            .args([&format!("--memlock={limit}"), "setpriv", "--bounding-set=-ipc_lock"])
            .arg(std::env::current_exe().unwrap())
            .args([NAME, "--exact", "--ignored", "--nocapture"])
            .env("UNDER_LIMIT", "1")
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    // The first limit stops the staging memory, and the second the heap.
    let needs = [65536, 16 << 20].map(|limit| {
        let told = start_under(limit);
        assert!(
            told.contains(&format!("the limit is {limit}; run `ulimit -l unlimited`")),
            "{told}"
        );
        let (_, rest) = told.split_once("bytes of locked memory: ").unwrap();
        rest.split(' ').next().unwrap().parse::<u64>().unwrap()
    });
    assert_eq!(needs[0], needs[1]);
    assert!(start_under(needs[0]).contains("started"));
}
