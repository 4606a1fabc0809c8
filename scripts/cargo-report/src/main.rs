//! Reads the output of `cargo --message-format json`, and prints what `scripts/install` needs, one
//! to a line: the command, the static library, and then each linker flag that the library needs.

use std::error::Error;
use std::path::Path;

use serde_json::Value;

fn main() -> Result<(), Box<dyn Error>> {
    let messages = serde_json::Deserializer::from_reader(std::io::stdin().lock()).into_iter();
    println!("{}", summarise(&messages.collect::<Result<Vec<Value>, _>>()?)?.join("\n"));
    Ok(())
}

/// The strings in the array `field` of each message that has one.
fn strings<'a>(messages: &'a [Value], field: &'a str) -> impl Iterator<Item = &'a str> {
    messages.iter().filter_map(move |m| m[field].as_array()).flatten().filter_map(Value::as_str)
}

fn summarise(messages: &[Value]) -> Result<Vec<String>, &'static str> {
    let command = messages.iter().find_map(|message| message["executable"].as_str());
    let archive = strings(messages, "filenames").find(|file| file.ends_with("/libfarput.a"));
    let libraries = messages.iter().find_map(|message| {
        message["message"]["message"].as_str()?.strip_prefix("native-static-libs: ")
    });

    // What a build script compiled is inside the archive, so its own folder is not needed.
    let outputs: Vec<_> = messages.iter().filter_map(|m| m["out_dir"].as_str()).collect();
    let folders = strings(messages, "linked_paths")
        .filter_map(|kind_and_path| Some(&kind_and_path[kind_and_path.find('/')?..]))
        .filter(|folder| !outputs.iter().any(|output| Path::new(folder).starts_with(output)))
        .map(|folder| format!("-L{folder}"));
    let libraries = libraries
        .ok_or("cargo did not list the libraries that farput needs")?
        .split(' ')
        // Compilers add these themselves.
        .filter(|flag| !["-lc", "-lgcc_s"].contains(flag))
        // `rdma-sys` asks for these, but farput loads libibverbs at run time and uses no librdmacm.
        .filter(|flag| !["-libverbs", "-lrdmacm"].contains(flag))
        .map(String::from);

    let mut lines = vec![
        command.ok_or("cargo did not name the command")?.to_owned(),
        archive.ok_or("cargo did not name libfarput.a")?.to_owned(),
    ];
    for flag in folders.chain(libraries) {
        if !lines.contains(&flag) {
            lines.push(flag);
        }
    }
    Ok(lines)
}

#[test]
fn paths_keep_their_commas_and_quotes_and_flags_come_once() {
    let messages = [
        serde_json::json!({ "out_dir": "/t/out", "linked_paths": ["native=/t/out/c", "native=/a,b", "/a,b"] }),
        serde_json::json!({ "message": { "message": "native-static-libs: -lmpi -lgcc_s -lm -lmpi -lc" } }),
        serde_json::json!({ "executable": null, "filenames": ["/t/libfarput.rlib", "/t \"2\"/libfarput.a"] }),
        serde_json::json!({ "executable": "/t/farput" }),
    ];
    let lines = ["/t/farput", "/t \"2\"/libfarput.a", "-L/a,b", "-lmpi", "-lm"];
    assert_eq!(summarise(&messages).unwrap(), lines);
    assert!(summarise(&messages[2..]).is_err());
}
