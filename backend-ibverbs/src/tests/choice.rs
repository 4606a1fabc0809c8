//! Choosing a port, a GID, an MTU and an address.

use std::time::Duration;

use crate::connect::{PortInfo, path, timeout_exponent};
use crate::nic::null::NullNic;
use crate::port::{PciLocation, candidates};
use crate::transport::null_port;
use crate::{Gid, Link, Options, Port};

fn choose(ports: &[Port], options: &Options, gpu: Option<&PciLocation>) -> Result<Port, String> {
    candidates(ports, options, gpu).map(|ports| ports[0].clone())
}

fn port(device: &str, link: Link, gids: &[(&str, bool)]) -> Port {
    let gid = |(index, &(address, roce_v2)): (u8, &(&str, bool))| Gid {
        index,
        address: address.parse().unwrap(),
        roce_v2,
    };
    Port { device: device.into(), link, gids: (0..).zip(gids).map(gid).collect(), ..null_port() }
}

fn infiniband(device: &str) -> Port {
    port(device, Link::InfiniBand, &[("fe80::1", false)])
}

fn place(path: &str, numa_node: u32) -> PciLocation {
    PciLocation { path: format!("/sys/devices/{path}").into(), numa_node: Some(numa_node) }
}

const GIDS: [(&str, bool); 6] = [
    ("fe80::1", false),
    ("fe80::1", true),
    ("::ffff:169.254.0.1", true),
    ("2001:db8::1", true),
    ("::ffff:192.0.2.1", false),
    ("::ffff:192.0.2.1", true),
];

#[test]
fn a_routable_roce_v2_gid_is_chosen_unless_a_setting_names_another() {
    let chosen = |count: usize, gid_index| {
        let ports = [port("a", Link::Ethernet, &GIDS[..count])];
        choose(&ports, &Options { gid_index, ..Options::default() }, None)
            .map(|port| port.gids[0].index)
    };
    assert_eq!([6, 5, 2, 1].map(|count| chosen(count, None).unwrap()), [5, 3, 1, 0]);
    assert_eq!(chosen(6, Some(0)), Ok(0));
    let refusal = chosen(6, Some(9)).unwrap_err();
    assert!(refusal.contains("GID 5 (192.0.2.1, RoCE v2) has no GID 9: change FARPUT_GID_INDEX"));
    assert!(chosen(0, None).unwrap_err().contains("an address"));
}

#[test]
fn the_nic_nearest_the_gpu_is_chosen_and_equals_take_turns() {
    let at = |device, path, node| Port { place: Some(place(path, node)), ..infiniband(device) };
    let ports = [at("a", "pci0/b1/s1/n", 0), at("b", "pci0/b1/s2/n", 0), at("c", "pci8/b9/n", 1)];
    let chosen = |gpu: Option<PciLocation>, local_rank| {
        choose(&ports, &Options { local_rank, ..Options::default() }, gpu.as_ref()).unwrap().device
    };
    assert_eq!(chosen(Some(place("pci0/b1/s2/g", 0)), 0), "b");
    assert_eq!(chosen(Some(place("pci9/b2/g", 1)), 0), "c");
    assert_eq!(
        [0, 1, 2].map(|local_rank| chosen(Some(place("pci0/b1/s3/g", 0)), local_rank)),
        ["a", "b", "a"]
    );
    assert_eq!([0, 1, 2].map(|local_rank| chosen(None, local_rank)), ["a", "b", "c"]);
}

#[test]
fn a_devices_place_is_read_through_its_link_in_sysfs() {
    let root = tempfile::tempdir().unwrap();
    let (device, link) =
        (root.path().canonicalize().unwrap().join("pci0"), root.path().join("link"));
    std::fs::create_dir(&device).unwrap();
    assert_eq!(PciLocation::of(&link), None);
    std::os::unix::fs::symlink(&device, &link).unwrap();
    for (text, numa_node) in [("1\n", Some(1)), ("-1\n", None)] {
        std::fs::write(device.join("numa_node"), text).unwrap();
        assert_eq!(PciLocation::of(&link), Some(PciLocation { path: device.clone(), numa_node }));
    }
}

#[test]
fn a_port_that_is_down_or_slow_is_passed_over_and_a_name_overrides() {
    let ports = [
        Port { active: false, rate: 400, ..infiniband("down") },
        Port { rate: 400, ..port("storage", Link::Ethernet, &GIDS) },
        Port { rate: 100, ..infiniband("two") },
        Port { rate: 200, number: 2, ..infiniband("two") },
    ];
    let chosen = |nics: &[(&str, Option<u8>)], mtu| {
        let nics = nics.iter().map(|&(device, number)| (device.into(), number)).collect();
        let port = choose(&ports, &Options { nics, mtu, ..Options::default() }, None)?;
        Ok::<_, String>(format!("{}:{} {}", port.device, port.number, port.mtu))
    };
    assert_eq!(chosen(&[], None).unwrap(), "two:2 4096");
    assert_eq!(chosen(&[("TWO", Some(1))], Some(1024)).unwrap(), "two:1 1024");
    assert_eq!(chosen(&[("down", None), ("storage", None)], None).unwrap(), "storage:1 4096");
    assert!(chosen(&[("down", None)], None).unwrap_err().contains("down:1, InfiniBand, down"));
    assert!(
        chosen(&[("two", Some(3))], None).unwrap_err().ends_with("down:1, storage:1, two:1, two:2")
    );
    assert!(chosen(&[], Some(8192)).unwrap_err().contains("lower FARPUT_MTU"));
    assert!(choose(&[], &Options::default(), None).unwrap_err().contains("ibv_devinfo"));
}

#[test]
fn infiniband_is_addressed_by_lid_within_a_subnet_and_all_else_by_gid() {
    let options = Options { service_level: 3, traffic_class: 104, ..Options::default() };
    let info = |port: &Port| PortInfo::new(port, &NullNic::default(), &options);
    let between = |mine: &Port, theirs: &Port| path(mine, &info(mine), &info(theirs), 9, &options);
    let (here, there) = (infiniband("a"), Port { lid: 77, mtu: 2048, ..infiniband("b") });
    let local = between(&here, &there);
    assert_eq!(
        (local.address.is_global, local.address.dlid, local.address.sl, local.mtu),
        (0, 77, 3, 2048)
    );
    let routed = port("c", Link::InfiniBand, &[("fec0:0:0:1::2", false)]);
    assert_eq!(between(&here, &routed).address.is_global, 1);
    assert_eq!(between(&here, &Port { needs_header: true, ..there }).address.is_global, 1);

    let roce = choose(&[port("d", Link::Ethernet, &GIDS)], &options, None).unwrap();
    let address = between(&roce, &roce).address;
    assert_eq!((address.is_global, address.grh.sgid_index, address.grh.traffic_class), (1, 5, 104));
}

#[test]
fn the_link_timeout_is_rounded_down_and_is_never_for_ever() {
    let limits =
        [Duration::from_secs(10), Duration::from_millis(540), Duration::ZERO, Duration::MAX];
    assert_eq!(limits.map(timeout_exponent), [18, 14, 1, 31]);
    // As NCCL and NVSHMEM have it.
    assert_eq!(timeout_exponent(Options::default().link_timeout), 20);
}
