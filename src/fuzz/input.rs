//! A script's bytes, as choices. Once they have run out, each choice is the first.

use arbitrary::unstructured::Int;
use arbitrary::{Arbitrary, Unstructured};

pub struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any<T: Arbitrary<'a>>(&mut self) -> T {
        self.0.arbitrary().unwrap()
    }

    pub fn up_to<T: Int>(&mut self, last: T) -> T {
        self.0.int_in_range(T::ZERO..=last).unwrap()
    }

    pub fn one_in(&mut self, times: u8) -> bool {
        self.up_to(times - 1) == times - 1
    }

    pub fn pick<'b, T>(&mut self, choices: &'b [T]) -> &'b T {
        self.0.choose(choices).unwrap()
    }

    /// A number of up to that many `bits`, as likely to be short as long.
    pub fn magnitude(&mut self, bits: u32) -> u64 {
        let bits = self.up_to(bits);
        self.up_to(!u64::MAX.unbounded_shl(bits))
    }

    /// What a counter of one of those `widths` holds shortly before it overflows.
    pub fn near_overflow(&mut self, widths: &[u32]) -> u64 {
        (u64::MAX >> (64 - self.pick(widths))) - self.magnitude(12)
    }

    pub fn bytes(&mut self, most: usize) -> Vec<u8> {
        (0..self.up_to(most)).map(|_| self.any()).collect()
    }
}
