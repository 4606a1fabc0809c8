//! Reads the values of settings as people type them.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

/// A value, or what is wrong with the text, worded to follow it: "is not a number".
pub type Parsed<T> = Result<T, String>;

/// One more than the highest core that the system's affinity calls can name.
const CORES: usize = rustix::thread::CpuSet::MAX_CPU;

const NOT_A_NUMBER: &str = "is not a number";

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

/// Splits "1,024.5 MiB" into "1024.5" and "mib", and refuses a number that could be misread.
/// `alone_is_whole` says that a number with no unit cannot be a fraction, so that "1,024" has only one
/// reading.
fn quantity(text: &str, alone_is_whole: bool) -> Parsed<(String, String)> {
    let text = text.trim().to_lowercase();
    if text.starts_with(['-', '\u{2212}']) {
        return Err("is negative".into());
    }
    // No unit begins with "e", which belongs to the number in "5e8".
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_alphabetic() && c != 'e').unwrap_or(text.len()));
    let number = number.trim().trim_start_matches('+').replace('_', "");
    let in_bytes = matches!(unit, "b" | "byte" | "bytes");
    let may_be_fraction = if unit.is_empty() { !alone_is_whole } else { !in_bytes };
    let digits = ungrouped(&number)?;
    if may_be_fraction && number.matches(',').count() == 1 && !number.contains('.') {
        return Err("has a comma that could mark either thousands or a fraction".into());
    }
    // The libraries want a digit before the point.
    digits.parse::<f64>().map(|_| (format!("0{digits}"), unit.into())).or(Err(NOT_A_NUMBER.into()))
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
        Err(NOT_A_NUMBER.into())
    }
}

/// A whole number within `range`.
pub fn count(text: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
    let (number, unit) = quantity(text, true)?;
    match number.parse::<f64>() {
        Ok(value) if unit.is_empty() && value.fract() == 0.0 => {
            within(value as usize, range, usize::to_string)
        }
        _ => Err("is not a whole number".into()),
    }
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
    const PREFIXES: [&str; 8] = ["kilo", "kibi", "mega", "mebi", "giga", "gibi", "tera", "tebi"];
    let (number, typed) = quantity(text, true)?;
    let unit =
        ["bytes", "byte", "b"].iter().find_map(|end| typed.strip_suffix(end)).unwrap_or(&typed);
    let unit = if PREFIXES.contains(&unit) { &unit[..1] } else { unit };
    if unit.is_empty() && number.parse().is_ok_and(|value: f64| value.fract() > 0.0) {
        return Err("is a fraction without a unit".into());
    }
    let bytes = match parse_size::Config::new().with_binary().parse_size(number + unit) {
        Ok(bytes) => bytes as usize,
        Err(parse_size::Error::PosOverflow) => usize::MAX,
        Err(_) => return Err(format!("has the unknown unit {typed:?}")),
    };
    within(bytes, range, |bytes| show_size(*bytes))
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

/// A time, such as `1.5 min` or `1h 30m`. A number alone is in units of `unit`; with no such unit, only zero may stand alone.
pub fn duration(text: &str, unit: Option<Duration>) -> Parsed<Duration> {
    use humantime::DurationError::{NumberOverflow, UnknownUnit};
    let (number, rest) = quantity(text, false)?;
    if rest.is_empty() {
        let value: f64 = number.parse().or(Err(NOT_A_NUMBER))?;
        let unit = unit.or((value == 0.0).then_some(Duration::ZERO)).ok_or("has no unit")?;
        return Ok(Duration::try_from_secs_f64(value * unit.as_secs_f64()).unwrap_or(Duration::MAX));
    }
    // The library knows only the short forms of these.
    let shorten =
        [("nanosecond", "ns"), ("microsecond", "us"), ("millisecond", "ms"), ("\u{3bc}s", "us")];
    let rest = shorten.iter().fold(rest, |rest, (long, short)| {
        rest.replace(&format!("{long}s"), short).replace(long, short)
    });
    humantime::parse_duration(&(number + &rest)).map_err(|error| match error {
        UnknownUnit { unit, .. } if unit.is_empty() => "has a number with no unit".into(),
        UnknownUnit { unit, .. } => format!("has the unknown unit {unit:?}"),
        NumberOverflow => "is too long, or has more decimals than its unit allows".into(),
        _ => "is not a time".into(),
    })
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
