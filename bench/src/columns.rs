//! Text in columns.

/// An indented line for each row. The columns numbered in `numbers` are set to the right.
pub fn lay_out<const N: usize>(rows: &[[String; N]], numbers: &[usize]) -> String {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let cell = |(column, text): (usize, &String)| {
        let width = widths[column];
        if numbers.contains(&column) {
            format!("  {text:>width$}")
        } else {
            format!("  {text:width$}")
        }
    };
    let line = |row: &[String; N]| row.iter().enumerate().map(cell).collect::<String>();
    rows.iter().map(|row| format!("{}\n", line(row).trim_end())).collect()
}
