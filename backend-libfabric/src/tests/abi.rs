//! `sys.rs` against libfabric's own headers.

use std::fmt::Write;
use std::process::Command;

use crate::sys::FACTS;

#[test]
#[ignore = "it needs libfabric's headers and a C compiler"]
fn constants_and_offsets_match_the_installed_headers() {
    let mut source = String::new();
    for header in ["fabric", "fi_atomic", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_rma"]
    {
        writeln!(source, "#include <rdma/{header}.h>").unwrap();
    }
    for (expression, value) in FACTS {
        let (expression, is_recent) =
            (expression.replace("r#", ""), expression.contains("PERMITTED"));
        let oldest = if is_recent { 21 } else { 0 };
        writeln!(source, "#if FI_MAJOR_VERSION > 1 || FI_MINOR_VERSION >= {oldest}").unwrap();
        writeln!(source, "_Static_assert({expression} == {value}ULL, \"{expression}\");\n#endif")
            .unwrap();
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output =
        Command::new("cc").args(["-fsyntax-only", "-w"]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
