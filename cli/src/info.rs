//! `farput info`.

use std::io::{self, Write};
use std::process::ExitCode;

use farput::command::{BackendInfo, Info, Setting};
use serde_json::{Map, Value, json};

#[derive(clap::Args)]
pub struct Options {
    /// Write one JSON object, and nothing else
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> anyhow::Result<ExitCode> {
    let info = Info::gather();
    let out = &mut io::stdout().lock();
    if options.json {
        writeln!(out, "{:#}", as_json(&info))?;
    } else {
        write_text(out, &info)?;
    }
    Ok(if info.problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn as_json(info: &Info) -> Value {
    fn each<T>(items: &[T], show: impl Fn(&T) -> Value) -> Value {
        items.iter().map(show).collect()
    }
    let limits: Map<_, _> = info.limits.iter().map(|l| (l.name.into(), l.value.into())).collect();
    json!({
        "version": info.version,
        "features": info.features,
        "launcher": info.launcher.map(|(name, rank, size)| {
            json!({ "name": name, "rank": rank, "size": size })
        }),
        "backends": each(&info.backends, |BackendInfo { backend, obstacle, details }| {
            json!({
                "name": backend.name(),
                "usable": obstacle.is_none(),
                "reason": obstacle,
                "details": each(details, |(subject, fact)| json!({ "subject": subject, "fact": fact })),
            })
        }),
        "gpus": info.gpus.as_deref().unwrap_or_default(),
        "no_gpu_reason": info.gpus.as_ref().err(),
        "interfaces": each(&info.interfaces, |(name, ip)| json!({ "name": name, "address": ip })),
        "rdma_ports": each(&info.rdma_ports, |(name, link)| json!({ "name": name, "link": link })),
        "limits": limits,
        "settings": each(&info.settings, |Setting { name, value, from, meaning, form }| {
            json!({ "name": name, "value": value, "from": from, "meaning": meaning, "form": form })
        }),
        "ignored_variables": info.ignored,
        "warnings": info.warnings,
        "problems": info.problems,
    })
}

fn write_text(out: &mut impl Write, info: &Info) -> io::Result<()> {
    writeln!(out, "farput {}\nFeatures: {}", info.version, info.features.join(", "))?;
    match info.launcher {
        Some((name, rank, size)) => writeln!(out, "Launcher: {name}, PE {rank} of {size}")?,
        None => writeln!(out, "Launcher: none")?,
    }
    let mut backends = Vec::new();
    for BackendInfo { backend, obstacle, details } in &info.backends {
        let state = obstacle.as_ref().map_or("usable".into(), |why| format!("not usable: {why}"));
        backends.push([backend.to_string(), state]);
        backends.extend(
            details.iter().map(|(subject, fact)| [String::new(), format!("{subject}: {fact}")]),
        );
    }
    section(out, "Backends", backends)?;
    match &info.gpus {
        Ok(gpus) => {
            section(out, "GPUs", (0..).zip(gpus).map(|(n, gpu)| [n.to_string(), gpu.into()]))?
        }
        Err(why) => section(out, "GPUs", [[format!("none: {why}")]])?,
    }
    section(out, "Network interfaces", info.interfaces.iter().cloned().map(<[_; 2]>::from))?;
    section(out, "RDMA ports", info.rdma_ports.iter().cloned().map(<[_; 2]>::from))?;
    section(
        out,
        "Limits",
        info.limits.iter().map(|l| [l.name.replace('_', " "), l.shown.clone()]),
    )?;
    let setting = |setting: &Setting| {
        let value = setting.value.as_deref().unwrap_or("(wrong)").escape_debug();
        let mark = if setting.from.is_some() { " *" } else { "" };
        [setting.name.into(), format!("{value}{mark}"), setting.meaning.into()]
    };
    section(out, "Settings (* from the environment)", info.settings.iter().map(setting))?;
    if !info.ignored.is_empty() {
        section(out, "Not settings, and ignored", info.ignored.iter().map(|n| [format!("{n:?}")]))?;
    }
    if !info.warnings.is_empty() {
        section(out, "Warnings", info.warnings.iter().map(|warning| [warning.clone()]))?;
    }
    section(out, "Problems", info.problems.iter().map(|problem| [problem.clone()]))
}

/// A heading, and rows in columns.
fn section<const N: usize>(
    out: &mut impl Write,
    heading: &str,
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = rows.into_iter().collect();
    writeln!(out, "\n{heading}{}", if rows.is_empty() { "\n  none" } else { "" })?;
    write!(out, "{}", farput_bench::columns::lay_out(&rows, &[]))
}
