//! Text for the user's terminal or shell.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};

use anyhow::Result;

/// Prints a command's result, and returns the exit status for that.
pub fn print(text: String) -> Result<u8> {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

/// Tells the user something on standard error.
pub fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "vpmu: {}", printable(&message.to_string()));
}

/// `message` with its control characters escaped, so that a guest's text cannot drive the terminal.
pub fn printable(message: &str) -> String {
    let mut text = String::new();
    for c in message.chars() {
        match c {
            _ if c.is_control() && c != '\n' && c != '\t' => text.extend(c.escape_default()),
            _ => text.push(c),
        }
    }
    text
}

/// `word` as one shell word, whatever its bytes.
pub fn quote(word: &[u8]) -> Vec<u8> {
    if !word.is_empty()
        && word
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_./=,".contains(byte))
    {
        return word.to_vec();
    }
    let pieces: Vec<_> = word.split(|&byte| byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}

/// `rows` in columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let mut text = String::new();
    for row in &rows {
        let cells: Vec<_> = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}", width(column)))
            .collect();
        let _ = writeln!(text, "{}", cells.join("  ").trim_end());
    }
    text
}
