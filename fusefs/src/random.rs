//! Bytes that nobody can guess.

/// From `ring`, which makes the system call itself. In a static binary the usual crates read
/// `/dev/urandom` instead, and an image may lack that.
pub fn random<const N: usize>() -> [u8; N] {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    random.expect("Linux has getrandom").expose()
}
