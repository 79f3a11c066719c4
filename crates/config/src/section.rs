//! The macro that declares the structs of a configuration file.

/// Declares a section of the file: each field's name in the file, its name here, its type and its default.
macro_rules! section {
    ($(#[$attribute:meta])* $name:ident { $($key:literal $field:ident: $type:ty $(= $default:expr)?,)* }) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
        #[serde(default)]
        pub struct $name {
            $(#[serde(rename = $key)] pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: section!(@default $($default)?),)* }
            }
        }
    };
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
}
pub(super) use section;
