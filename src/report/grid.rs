//! Lays rows out in columns that fit the screen. All text passes through `Cell`, which escapes it.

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
        Screen::of_stdout_or(80)
    }

    /// Like `of_stdout`, but nothing is cut short in a pipe or a file.
    pub fn of_stdout_if_known() -> Screen {
        Screen::of_stdout_or(usize::MAX / 2)
    }

    /// `default` is the width if neither a terminal nor COLUMNS gives one.
    fn of_stdout_or(default: usize) -> Screen {
        let terminal = terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| usize::from(width.0));
        let columns = terminal.or_else(|| config::variable("COLUMNS")?.parse().ok()).filter(|columns| *columns > 0);
        let no_colour = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        Screen {
            columns: columns.map_or(default, |columns| columns.min(1000)),
            colour: text::can_redraw(std::io::stdout()) && !no_colour,
        }
    }

    /// Whether the screen is wide enough to show names in full.
    pub fn is_wide(self) -> bool {
        self.columns >= 110
    }

    fn paint(self, text: &str, ink: Ink) -> String {
        if !self.colour || text.is_empty() || ink == Ink::Plain {
            return text.to_owned();
        }
        format!("\x1b[{}m{text}\x1b[0m", ink as u8)
    }

    /// Text of any length, wrapped under an indent.
    pub fn paragraph(self, indent: usize, cell: &Cell) -> String {
        let indent = indent.min(self.columns / 2);
        let lines = textwrap::wrap(&cell.text, self.columns - indent);
        lines.iter().map(|line| format!("{:indent$}{}\n", "", self.paint(line, cell.ink))).collect()
    }
}

/// A colour or style of text. Each value is the terminal's SGR code for it.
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

    /// The value, or `?` if it is unknown. Unknown is never shown as zero or as blank.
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
    /// Short remarks. They follow the last cell if there is room, or else go on a line beneath.
    pub asides: Vec<Cell>,
    /// Remarks that always go beneath the row, each on lines of its own.
    pub warnings: Vec<Cell>,
}

impl From<Vec<Cell>> for Row {
    fn from(cells: Vec<Cell>) -> Row {
        Row { cells, ..Row::default() }
    }
}

/// Lays out a table. A heading that starts with `>` aligns its column to the right.
///
/// A column that is empty in every row is left out. The last column takes what room is left.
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
    std::iter::once(&header).chain(rows).map(|row| render_row(row, headings, &widths, screen)).collect()
}

/// Where the last column will begin, for rows that have all their cells but the last.
pub fn start_of_last_column(headings: &[&str], rows: &[Row]) -> usize {
    let width = |(column, heading): (usize, &&str)| {
        let widths = rows.iter().filter_map(|row| row.cells.get(column)).map(Cell::width);
        widths.max().filter(|widest| *widest > 0).map_or(0, |it| it.max(heading.trim_start_matches('>').width()) + GAP)
    };
    headings.iter().enumerate().rev().skip(1).map(width).sum()
}

/// One row, with its asides and warnings. `widths` has the index and width of each column that is shown.
fn render_row(row: &Row, headings: &[&str], widths: &[(usize, usize)], screen: Screen) -> String {
    let mut line = ScreenLine::new(screen);
    // Where the column of the last cell so far begins, and where the next column begins.
    let mut last_start = 0;
    let mut next_start = 0;
    for (column, width) in widths {
        let Some(cell) = row.cells.get(*column) else { break };
        let padding = if headings[*column].starts_with('>') { width - cell.width() } else { 0 };
        line.put(next_start + padding, cell);
        last_start = next_start;
        next_start += width + GAP;
    }

    let indent = widths.first().map_or(0, |(_, width)| width + GAP);
    let paragraphs = |cells: &[Cell]| cells.iter().map(|cell| screen.paragraph(indent, cell)).collect::<String>();
    let asides_width = row.asides.iter().map(|aside| GAP + aside.width()).sum::<usize>().saturating_sub(GAP);
    let after_cells = if row.cells.len() < headings.len() { next_start } else { line.used + GAP };
    let mut out = String::new();
    if asides_width == 0 || after_cells + asides_width <= screen.columns {
        line.put_all(after_cells, &row.asides);
        out += &line.finish();
    } else if indent + asides_width <= screen.columns {
        // The asides get a line of their own, and start as near to the last cell's column as they can.
        let mut beneath = ScreenLine::new(screen);
        beneath.put_all(last_start.min(screen.columns - asides_width), &row.asides);
        out += &line.finish();
        out += &beneath.finish();
    } else {
        out += &line.finish();
        out += &paragraphs(&row.asides);
    }
    out + &paragraphs(&row.warnings)
}

/// A line that is filled from left to right, and cut at the edge of the screen.
struct ScreenLine {
    screen: Screen,
    text: String,
    /// How many columns are filled.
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

    /// Puts cells one after another, starting at this column.
    fn put_all(&mut self, mut column: usize, cells: &[Cell]) {
        for cell in cells {
            self.put(column, cell);
            column = self.used + GAP;
        }
    }

    fn finish(self) -> String {
        self.text + "\n"
    }
}
