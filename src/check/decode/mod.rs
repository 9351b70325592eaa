//! The manuals' names for registers and their fields.

mod arm64;
mod s390;
mod x86;

pub use arm64::arm64;
pub use s390::s390;
pub use x86::x86;

/// Each field's name, lowest bit and width. A name that recurs continues its field upwards.
type Layout = &'static [(&'static str, u32, u32)];

/// What a register is.
#[derive(Default)]
pub struct Decoded {
    pub name: String,
    pub address: Option<u64>,
    /// The counter whose count it holds.
    pub counter: Option<String>,
    layout: Layout,
}

impl Decoded {
    fn new(name: impl Into<String>, layout: Layout) -> Self {
        Self {
            name: name.into(),
            layout,
            ..Self::default()
        }
    }

    fn count(name: impl Into<String>, counter: impl Into<String>) -> Self {
        Self {
            counter: Some(counter.into()),
            ..Self::new(name, &[])
        }
    }

    fn at(self, address: u64) -> Self {
        Self {
            address: Some(address),
            ..self
        }
    }

    /// The fields of `value` that are not zero.
    pub fn fields(&self, value: u64) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let join = move |parts: Layout| {
            let field = parts.iter().rfold(0, |high: u64, (_, low, width)| {
                high << width | value >> low & ((1 << width) - 1)
            });
            (parts[0].0, field)
        };
        let fields = self.layout.chunk_by(|a, b| a.0 == b.0).map(join);
        fields.filter(|(_, field)| *field != 0)
    }
}
