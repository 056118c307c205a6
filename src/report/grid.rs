//! Lays rows out in columns that fit the screen. All text passes through `Cell`, which makes it inert.

use unicode_width::UnicodeWidthStr;

use crate::{config, text};

const GAP: usize = 2;

#[derive(Clone, Copy)]
pub struct Screen {
    pub columns: usize,
    pub colour: bool,
}

impl Screen {
    pub fn of_stdout() -> Screen {
        let terminal = terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| usize::from(width.0));
        let columns = terminal.or_else(|| config::variable("COLUMNS")?.parse().ok()).filter(|columns| *columns > 0);
        let no_colour = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        Screen { columns: columns.unwrap_or(80).min(1000), colour: text::can_redraw(std::io::stdout()) && !no_colour }
    }

    /// Whether there is room to shorten nothing.
    pub fn is_wide(self) -> bool {
        self.columns >= 110
    }

    fn paint(self, text: &str, ink: Ink) -> String {
        match ink {
            _ if !self.colour || text.is_empty() => text.to_owned(),
            Ink::Plain => text.to_owned(),
            _ => format!("\x1b[{}m{text}\x1b[0m", ink as u8),
        }
    }

    /// Text of any length, wrapped under an indent.
    pub fn paragraph(self, indent: usize, cell: &Cell) -> String {
        let indent = indent.min(self.columns / 2);
        let lines = textwrap::wrap(&cell.text, self.columns - indent);
        lines.iter().map(|line| format!("{:indent$}{}\n", "", self.paint(line, cell.ink))).collect()
    }
}

/// Each is its SGR code.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Ink {
    #[default]
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

#[derive(Clone, Default)]
pub struct Cell {
    text: String,
    ink: Ink,
}

impl Cell {
    pub fn new(text: impl ToString) -> Cell {
        Cell { text: text::escape(&text.to_string()), ink: Ink::Plain }
    }

    /// Unknown is never shown as zero or as blank.
    pub fn known(value: Option<impl ToString>) -> Cell {
        value.map_or_else(|| Cell::new("?"), Cell::new)
    }

    pub fn ink(self, ink: Ink) -> Cell {
        Cell { ink, ..self }
    }

    pub fn at_most(self, columns: usize) -> Cell {
        Cell { text: text::fit(&self.text, columns), ..self }
    }

    fn width(&self) -> usize {
        self.text.width()
    }
}

#[derive(Default)]
pub struct Row {
    pub cells: Vec<Cell>,
    /// Short remarks: after the last cell where there is room, else on a line beneath.
    pub asides: Vec<Cell>,
    /// Always beneath.
    pub warnings: Vec<Cell>,
}

impl From<Vec<Cell>> for Row {
    fn from(cells: Vec<Cell>) -> Row {
        Row { cells, ..Row::default() }
    }
}

/// A heading that starts with `>` aligns its column to the right. A column that is empty in every
/// row is left out, and the last one takes what room is left.
pub fn render(headings: &[&str], rows: &[Row], screen: Screen) -> String {
    let header = Row::from(
        headings.iter().map(|heading| Cell::new(heading.trim_start_matches('>')).ink(Ink::Bold)).collect::<Vec<_>>(),
    );
    let width = |column: usize| {
        let widest =
            rows.iter().filter_map(|row| row.cells.get(column)).map(Cell::width).max().filter(|widest| *widest > 0)?;
        Some((column, widest.max(header.cells[column].width())))
    };
    let widths: Vec<_> = (0..headings.len()).filter_map(width).collect();
    let indent = widths.first().map_or(0, |(_, width)| width + GAP);

    let mut out = String::new();
    for row in [&header].into_iter().chain(rows) {
        let mut line = ScreenLine::new(screen);
        // Where the last cell's column begins, and where the next one's does.
        let (mut last, mut next) = (0, 0);
        for (column, width) in &widths {
            let Some(cell) = row.cells.get(*column) else { break };
            line.put(next + if headings[*column].starts_with('>') { width - cell.width() } else { 0 }, cell);
            (last, next) = (next, next + width + GAP);
        }
        let needed = row.asides.iter().map(|aside| GAP + aside.width()).sum::<usize>().saturating_sub(GAP);
        let mut at = if row.cells.len() < headings.len() { next } else { line.used + GAP };
        let mut wrapped = &row.asides[..0];
        if at + needed > screen.columns && needed > 0 {
            // As nearly under the last cell as they fit.
            match screen.columns.checked_sub(needed).filter(|start| *start >= indent) {
                Some(start) => {
                    out += &std::mem::replace(&mut line, ScreenLine::new(screen)).finish();
                    at = start.min(last);
                }
                None => wrapped = &row.asides,
            }
        }
        for aside in row.asides.iter().filter(|_| wrapped.is_empty()) {
            line.put(at, aside);
            at = line.used + GAP;
        }
        out += &line.finish();
        out.extend(wrapped.iter().chain(&row.warnings).map(|cell| screen.paragraph(indent, cell)));
    }
    out
}

struct ScreenLine {
    screen: Screen,
    text: String,
    /// In columns.
    used: usize,
}

impl ScreenLine {
    fn new(screen: Screen) -> ScreenLine {
        ScreenLine { screen, text: String::new(), used: 0 }
    }

    fn put(&mut self, column: usize, cell: &Cell) {
        let shown = text::fit(&cell.text, self.screen.columns.saturating_sub(column));
        if !shown.is_empty() {
            self.text += &" ".repeat(column.saturating_sub(self.used));
            self.text += &self.screen.paint(&shown, cell.ink);
            self.used = column + shown.width();
        }
    }

    fn finish(self) -> String {
        self.text + "\n"
    }
}
