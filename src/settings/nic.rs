//! The settings of an InfiniBand or RoCE NIC. They are checked even where that backend is not built.

use std::time::Duration;

use super::parse::{self, Parsed};

/// A device, and perhaps one of its ports.
type Name = (String, Option<u8>);

#[derive(Clone, Debug, Default)]
pub(crate) struct NicSettings {
    pub names: Vec<Name>,
    pub gid_index: Option<u8>,
    pub partition_key: Option<u16>,
    pub mtu: Option<usize>,
    pub service_level: u8,
    pub traffic_class: u8,
    pub queue_pairs: Option<usize>,
    pub link_timeout: Duration,
    pub ordered_writes: bool,
    /// How many device contexts may post to the NIC from kernels.
    pub mlx5: usize,
}

/// Names such as `mlx5_0:1,mlx5_1`. A leading `=`, which elsewhere asks for an exact match, is allowed.
pub(super) fn names(text: &str) -> Parsed<Vec<Name>> {
    let text = text.trim_start_matches('=').to_lowercase();
    let text = text.split([':', '/']).map(str::trim).collect::<Vec<_>>().join(":");
    let name = |item: &str| {
        let (device, port) = item.split_once(':').map_or((item, None), |(d, p)| (d, Some(p)));
        if device.is_empty()
            || !device.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        {
            return Err("is not a list of NICs".to_owned());
        }
        match port.map(str::parse::<u8>).transpose() {
            Ok(port @ (None | Some(1..))) => Ok((device.to_owned(), port)),
            _ => Err("has a port that is not from 1 to 255".to_owned()),
        }
    };
    text.split([',', ';', ' ', '\t']).filter(|item| !item.is_empty()).map(name).collect()
}

pub(super) fn show_names(names: &[Name]) -> String {
    let show =
        |(device, port): &Name| port.map_or(device.clone(), |port| format!("{device}:{port}"));
    if names.is_empty() {
        "auto".into()
    } else {
        names.iter().map(show).collect::<Vec<_>>().join(",")
    }
}

/// A number up to `most`, in decimal or, as switches' manuals write it, in hexadecimal.
fn number(text: &str, most: u16) -> Parsed<u16> {
    let hexadecimal =
        text.to_lowercase().strip_prefix("0x").map(|hex| u64::from_str_radix(hex, 16));
    let decimal = hexadecimal.and_then(Result::ok).map_or(text.into(), |value| value.to_string());
    parse::count(&decimal, 0..=most.into()).map(|value| value as u16)
}

pub(super) fn byte(text: &str, most: u8) -> Parsed<u8> {
    number(text, most.into()).map(|value| value as u8)
}

pub(super) fn partition_key(text: &str) -> Parsed<u16> {
    number(text, u16::MAX)
}

pub(super) fn mtu(text: &str) -> Parsed<usize> {
    match parse::size(text, 0..=usize::MAX)? {
        mtu @ 256..=4096 if mtu.is_power_of_two() => Ok(mtu),
        _ => Err("is not an MTU of InfiniBand or RoCE".into()),
    }
}

pub(super) fn link_timeout(text: &str) -> Parsed<Duration> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    parse::limit(text)?.filter(|time| allowed.contains(time)).ok_or("is out of range".into())
}

/// A number of contexts, where `on` is one.
pub(super) fn contexts(text: &str) -> Parsed<usize> {
    parse::switch(text).map(usize::from).or_else(|_| parse::count(text, 0..=64))
}
