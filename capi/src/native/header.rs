//! Checks that the headers declare exactly what the Rust defines: every function with its
//! arguments' types and names, every enumeration, and every structure.

use std::collections::BTreeSet;

use super::*;

/// C's tokens, less those that the Rust does not tell and that change no call.
fn tokens(text: &str) -> String {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let spaced = |c| if is_word(c) { String::from(c) } else { format!(" {c} ") };
    let text: String = text.replace("r#", "").chars().map(spaced).collect();
    let kept = text.split_whitespace().filter(|word| !["const", "unsigned"].contains(word));
    kept.collect::<Vec<_>>().join(" ")
}

/// The declarations of a header's C part, other than those of opaque types.
fn declarations(header: &str) -> Vec<String> {
    let (_, inside) = header.split_once("extern \"C\" {\n#endif").unwrap();
    let (inside, _) = inside.split_once("#ifdef __cplusplus").unwrap();
    let code: String = inside.split("/*").map(|part| part.rsplit("*/").next().unwrap()).collect();
    let mut depth = 0;
    let ends = |c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        c == ';' && depth == 0
    };
    let is_opaque = |text: &str| text.starts_with("typedef struct") && !text.contains('{');
    code.split(ends).map(tokens).filter(|text| !text.is_empty() && !is_opaque(text)).collect()
}

#[test]
fn the_headers_agree_with_the_rust() {
    let in_c = [
        declarations(include_str!("../../include/farput.h")),
        #[cfg(feature = "nvshmem-compat")]
        declarations(include_str!("../../include/farput_nvshmem.h")),
    ];
    let in_rust = [
        prototypes(),
        atomic::prototypes(),
        collective::prototypes(),
        communicator::prototypes(),
        context::prototypes(),
        device::prototypes(),
        ep::prototypes(),
        ep_structures::definitions(),
        job::prototypes(),
        memory::prototypes(),
        #[cfg(feature = "nvshmem-compat")]
        nvshmem::prototypes(),
        shrink::prototypes(),
        start::prototypes(),
        stream::prototypes(),
        team::prototypes(),
        transfer::prototypes(),
        enums::definitions(),
        vec![start::Setting::definition(), start::Id::definition(), device::Wait::definition()],
        vec![start::ALL_GATHER.into()],
    ];
    let in_c = BTreeSet::from_iter(in_c.concat());
    let in_rust = in_rust.concat().iter().map(|text| tokens(text.trim_end_matches(';'))).collect();
    let (only_c, only_rust) = (&in_c - &in_rust, &in_rust - &in_c);
    assert!(in_c == in_rust, "only in C: {only_c:#?}\nonly in Rust: {only_rust:#?}");
}
