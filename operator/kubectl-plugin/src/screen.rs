//! Prints tables and paragraphs. Text from the cluster is escaped, so that it cannot control the terminal.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use aliquot_crds::Mebibytes;
use comfy_table::{Cell, Color, Table, presets};
use serde::Serialize;

const WIDTH: usize = 80;
const BAR_CELLS: u64 = 6;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    Wide,
    Json,
    Yaml,
    Csv,
}

/// Prints `data` as JSON or YAML. For any other format it prints the result of `draw`, whose argument says whether
/// the output is wide.
pub(crate) fn show(
    format: Option<Format>,
    data: &impl Serialize,
    draw: impl FnOnce(bool) -> String,
) -> anyhow::Result<()> {
    print(&match format {
        // JSON escapes only the lowest control characters, and these escapes read back the same in YAML.
        Some(Format::Json) => escape_lines(&serde_json::to_string_pretty(data)?),
        Some(Format::Yaml) => escape_lines(&serde_yaml::to_string(data)?),
        Some(Format::Wide | Format::Csv) | None => draw(format.is_some()),
    })
}

pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}

pub(crate) fn clear() -> anyhow::Result<()> {
    let sequence = if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" };
    Ok(write!(io::stdout(), "{sequence}")?)
}

/// A label, and text wrapped to stand beside it.
pub(crate) fn paragraph(label: &str, text: &str) -> String {
    let indent = " ".repeat(label.chars().count());
    let options = textwrap::Options::new(WIDTH).initial_indent(label).subsequent_indent(&indent);
    let options = options
        .word_separator(textwrap::WordSeparator::AsciiSpace)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&escape(&text.replace('\n', " ")), options)
}

pub(crate) fn cell(text: impl Display) -> Cell {
    Cell::new(escape(&text.to_string()))
}

/// `part` of `whole` as a bar and a percentage, or `?` if it is not known.
pub(crate) fn bar(part: Option<u64>, whole: u64) -> Cell {
    let Some(part) = part else { return cell(format_args!("{:11}", "?")) };
    let percent = part.saturating_mul(100).div_ceil(whole.max(1));
    let filled = percent.saturating_mul(BAR_CELLS).div_ceil(100);
    let cells: String = (0..BAR_CELLS).map(|index| if index < filled { '█' } else { '░' }).collect();
    cell(format_args!("{cells} {percent:3}%")).fg(if percent >= 90 { Color::Yellow } else { Color::Cyan })
}

/// Rounded down, so that a size said to fit does.
pub(crate) fn size(size: Mebibytes) -> String {
    match (size.0 / 1024, size.0 % 1024 * 10 / 1024) {
        (0, _) => size.to_string(),
        (whole, 0) => format!("{whole}Gi"),
        (whole, tenths) => format!("{whole}.{tenths}Gi"),
    }
}

pub(crate) fn or_dash(value: Option<impl Display>) -> Cell {
    value.map_or_else(|| cell("-"), cell)
}

/// Columns as kubectl prints them.
pub(crate) fn table(indent: u16, header: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_row(header).add_rows(rows);
    if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        table.force_no_tty();
    }
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if index == 0 { indent } else { 2 }, 0));
    }
    table.trim_fmt()
}

/// Whether [`table`] keeps these within the screen.
pub(crate) fn fits(header: &[&str], rows: &[Vec<Cell>]) -> bool {
    let widest = |(index, title): (usize, &&str)| {
        rows.iter().map(|row| row[index].content().chars().count()).fold(title.len(), usize::max) + 2
    };
    header.iter().enumerate().map(widest).sum::<usize>() <= WIDTH + 2
}

/// A table whose first columns are names. Names are never cut short, since they are there to be copied. If they are
/// too long, they get lines of their own.
pub(crate) fn fitted(names: usize, header: &[&str], rows: Vec<Vec<Cell>>, wide: bool) -> String {
    if wide || fits(header, &rows) {
        return table(0, header, rows);
    }
    let label = |row: &Vec<Cell>| row[..names].iter().map(Cell::content).collect::<Vec<_>>().join("/");
    let labels = [header[..names].join("/")].into_iter().chain(rows.iter().map(label));
    let figures = table(4, &header[names..], rows.iter().map(|row| row[names..].to_vec()));
    let pair = |(label, figures): (String, _)| format!("{}\n{figures}", paragraph("", &label));
    labels.zip(figures.lines()).map(pair).collect::<Vec<_>>().join("\n")
}

/// A screen with each note as a paragraph below it.
pub(crate) fn with_notes(body: String, notes: &[String]) -> String {
    [body].into_iter().chain(notes.iter().map(|note| paragraph("", note))).collect::<Vec<_>>().join("\n\n")
}

fn escape_lines(text: &str) -> String {
    text.lines().map(escape).collect::<Vec<_>>().join("\n")
}

/// Escapes control characters, and those that change the direction of text.
pub(crate) fn escape(text: &str) -> String {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unsafe(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_character_reaches_the_terminal() {
        let hostile = "a\x1b[2J\u{9b}b\r\u{202e}\nc";
        assert_eq!(paragraph("", hostile), r"a\u001b[2J\u009bb\u000d\u202e c");
        assert_eq!(table(0, &["NAME"], [vec![cell(hostile)]]).matches(char::is_control).count(), 1);
        let json = escape_lines(&serde_json::to_string(hostile).unwrap());
        assert!(json.is_ascii() && serde_json::from_str::<String>(&json).unwrap() == hostile);
    }

    #[test]
    fn a_size_is_never_shown_larger_than_it_is() {
        assert_eq!(
            [0, 1023, 1024, 2047, 81440].map(|mebibytes| size(Mebibytes(mebibytes))),
            ["0", "1023Mi", "1Gi", "1.9Gi", "79.5Gi"]
        );
    }
}
