//! Reads the values of settings as people type them.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

/// A value, or what is wrong with the text, worded to follow it: "is not a number".
pub type Parsed<T> = Result<T, String>;

/// One more than the highest core that the system's affinity calls can name.
const CORES: usize = rustix::thread::CpuSet::MAX_CPU;

/// The letters and digits of `text` in lower case, so that `RO_MPI` and `ro-mpi` are one word.
pub fn word(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Drops surrounding space, and the quotes that some environment files leave in.
pub fn bare(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote: char| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(text, str::trim)
}

/// `None` for the words that leave a setting to farput, and otherwise what `parse` says.
pub fn or_auto<T>(text: &str, parse: impl FnOnce(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    if is_auto(text) { Ok(None) } else { parse(text).map(Some) }
}

pub(crate) fn is_auto(text: &str) -> bool {
    matches!(word(text).as_str(), "auto" | "default" | "none" | "any")
}

/// Splits "1,024.5 MiB" into 1024.5 and "mib". `alone_is_whole` says that a number with no unit
/// cannot be a fraction, so that "1,024" has only one reading.
fn quantity(text: &str, alone_is_whole: bool) -> Parsed<(f64, String)> {
    let text = text.trim().to_lowercase();
    if text.starts_with(['-', '\u{2212}']) {
        return Err("is negative".into());
    }
    let unit = text.rsplit(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
    let number = text[..text.len() - unit.len()].trim().replace('_', "");
    let in_bytes = matches!(unit, "b" | "byte" | "bytes");
    let may_be_fraction = if unit.is_empty() { !alone_is_whole } else { !in_bytes };
    let grouped = ungrouped(&number)?;
    if may_be_fraction && number.matches(',').count() == 1 && !number.contains('.') {
        return Err("has a comma that could mark either thousands or a fraction".into());
    }
    match grouped.parse::<f64>() {
        Ok(value) if value.is_finite() => Ok((value, unit.into())),
        _ => Err("is not a number".into()),
    }
}

/// Drops the commas or spaces between thousands.
fn ungrouped(number: &str) -> Parsed<String> {
    let whole = number.split('.').next().unwrap_or_default();
    let groups: Vec<&str> = whole.split(|c: char| c == ',' || c.is_whitespace()).collect();
    let leads = (1..=3).contains(&groups[0].len()) && !groups[0].starts_with('0');
    if groups.len() == 1 || leads && groups[1..].iter().all(|group| group.len() == 3) {
        Ok(groups.concat() + &number[whole.len()..])
    } else if whole.contains(',') {
        Err("has a comma that does not separate thousands (the decimal mark is a point)".into())
    } else {
        Err("is not a number".into())
    }
}

/// A whole number within `range`.
pub fn count(text: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
    let (value, unit) = quantity(text, true)?;
    if !unit.is_empty() || value.fract() != 0.0 {
        return Err("is not a whole number".into());
    }
    within(value as usize, range, usize::to_string)
}

fn within(
    value: usize,
    range: RangeInclusive<usize>,
    show: impl Fn(&usize) -> String,
) -> Parsed<usize> {
    match value {
        _ if value < *range.start() => Err(format!("is below the least, {}", show(range.start()))),
        _ if value > *range.end() => Err(format!("is above the most, {}", show(range.end()))),
        _ => Ok(value),
    }
}

/// A number of bytes within `range`. As in OpenSHMEM, every unit is a power of 1,024.
pub fn size(text: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
    let (value, unit) = quantity(text, true)?;
    let suffix = ["bytes", "byte", "b"].iter().find_map(|suffix| unit.strip_suffix(suffix));
    let power = match suffix.unwrap_or(&unit) {
        "" if value.fract() != 0.0 => return Err("is a fraction without a unit".into()),
        "" => 0,
        "k" | "ki" | "kilo" | "kibi" => 1,
        "m" | "mi" | "mega" | "mebi" => 2,
        "g" | "gi" | "giga" | "gibi" => 3,
        "t" | "ti" | "tera" | "tebi" => 4,
        _ => return Err(format!("has the unknown unit {unit:?}")),
    };
    within((value * 1024_f64.powi(power)).ceil() as usize, range, |bytes| show_size(*bytes))
}

/// A size as OpenSHMEM's variable has it: whatever follows the multiplier is ignored, and the heap
/// must hold at least that much, so it is rounded up to whole pages.
pub fn symmetric_size(text: &str) -> Option<usize> {
    let parse = |text: &str| size(text, 0..=1 << farput_core::OFFSET_BITS).ok();
    let multiplier = text.find(|letter| "kmgtKMGT".contains(letter));
    let bytes = parse(text).or_else(|| parse(&text[..=multiplier?]))?;
    Some(bytes.max(1).next_multiple_of(4096))
}

/// `bytes` in the largest unit that is exact.
pub fn show_size(bytes: usize) -> String {
    let power = (bytes.max(1).trailing_zeros() as usize / 10).min(4);
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB", "TiB"][power])
}

/// A time. A number alone is in units of `unit`; with no such unit, only zero may stand alone.
pub fn duration(text: &str, unit: Option<Duration>) -> Parsed<Duration> {
    let (value, typed) = quantity(text, false)?;
    let seconds = match typed.as_str() {
        "" if value == 0.0 => 0.0,
        "" => unit.ok_or("has no unit")?.as_secs_f64(),
        "ns" | "nsec" | "nanosecond" | "nanoseconds" => 1e-9,
        "us" | "\u{b5}s" | "\u{3bc}s" | "usec" | "microsecond" | "microseconds" => 1e-6,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1e-3,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86400.0,
        _ => return Err(format!("has the unknown unit {typed:?}")),
    };
    Ok(Duration::try_from_secs_f64(value * seconds).unwrap_or(Duration::MAX))
}

/// A time in which a number alone is seconds, or `None` for no limit.
pub fn limit(text: &str) -> Parsed<Option<Duration>> {
    match word(text).as_str() {
        "none" | "never" | "off" | "forever" | "inf" | "infinite" | "unlimited" => Ok(None),
        _ => duration(text, Some(Duration::from_secs(1))).map(Some),
    }
}

/// A [`limit`] that is not zero.
pub fn deadline(text: &str) -> Parsed<Option<Duration>> {
    match limit(text)? {
        Some(Duration::ZERO) => Err("could mean either no deadline or no waiting".into()),
        limit => Ok(limit),
    }
}

/// Yes or no.
pub fn switch(text: &str) -> Parsed<bool> {
    match text.trim().to_lowercase().as_str() {
        "1" | "y" | "yes" | "on" | "true" | "enable" | "enabled" => Ok(true),
        "0" | "n" | "no" | "off" | "false" | "disable" | "disabled" => Ok(false),
        _ => Err("is neither on nor off".into()),
    }
}

/// Cores and ranges of cores, such as `2,4-6`, in the order given.
pub fn cores(text: &str) -> Parsed<Vec<usize>> {
    let text = text.trim().trim_start_matches('[').trim_end_matches(']');
    let text = text.split(['-', '\u{2013}']).map(str::trim).collect::<Vec<_>>().join("-");
    let core = |text: &str| match text.parse::<usize>() {
        Ok(core) if core < CORES => Ok(core),
        Ok(_) => Err(format!("names a core above the highest, {}", CORES - 1)),
        Err(_) => Err("is not a list of cores".to_owned()),
    };
    let mut cores = Vec::new();
    for item in text.split([',', ';', ' ', '\t']).filter(|item| !item.is_empty()) {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = core(first)?..=core(last)?;
        if range.is_empty() {
            return Err(format!("has the range {item}, which runs backwards"));
        }
        cores.extend(range);
    }
    if cores.is_empty() { Err("names no core".into()) } else { Ok(cores) }
}

/// A host name or address, perhaps with a port.
pub fn host_and_port(text: &str) -> Parsed<(String, Option<u16>)> {
    let text = text.trim().to_lowercase();
    let text = text.strip_prefix("tcp://").unwrap_or(&text).trim_end_matches('/');
    if let Ok(ip) = text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
        return Ok((ip.to_string(), None));
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) => match port.trim().parse() {
            Ok(port @ 1..) => (host.trim(), Some(port)),
            _ => return Err("has a port that is not from 1 to 65535".into()),
        },
        None => (text, None),
    };
    if let Ok(address) = text.parse::<SocketAddr>() {
        return Ok((address.ip().to_string(), port));
    }
    let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    if host.is_empty() || !host.chars().all(in_name) {
        return Err("is not a host name or address".into());
    }
    Ok((host.into(), port))
}
