use crate::{Options, Tcp};

#[test]
fn it_conforms() {
    farput_conformance::check_transport(|_, _| Tcp::new(Options::default()));
}
