//! The one style of table that reports use.

use std::fmt;

use comfy_table::{CellAlignment, Table, presets};

/// Writes `rows` under `headings`. A heading that starts with `>` is that of a column of numbers.
pub(crate) fn write<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    table.set_header(headings.map(|heading| heading.trim_start_matches('>')));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    f.write_str(&table.trim_fmt())
}
