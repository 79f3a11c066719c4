//! What a reflector returns.

/// What a reflector has learned of its collection.
pub enum Change<T, List = Vec<T>> {
    /// Everything that exists. What is not in it has been deleted.
    Listed(List),
    /// An object was added or modified.
    Applied(T),
    Deleted(T),
}

impl<T> Change<T> {
    /// For a reflector of one name. Returns the object as it is now, or `None` if it does not exist.
    pub fn into_only_object(self) -> Option<T> {
        match self {
            Self::Listed(mut all) => all.pop(),
            Self::Applied(object) => Some(object),
            Self::Deleted(_) => None,
        }
    }
}

/// A part of a list. The list counts only once its last page has come, and another may begin before that.
pub struct Page<T> {
    pub objects: Vec<T>,
    pub is_first: bool,
    pub is_last: bool,
}

impl<T> Page<T> {
    pub fn whole(objects: Vec<T>) -> Self {
        Self { objects, is_first: true, is_last: true }
    }

    pub fn filter_map<U>(self, convert: impl FnMut(T) -> Option<U>) -> Page<U> {
        let Self { objects, is_first, is_last } = self;
        Page { objects: objects.into_iter().filter_map(convert).collect(), is_first, is_last }
    }

    /// Makes two pages, each with one part of every object.
    pub fn unzip<A, B>(self, split: impl FnMut(T) -> (A, B)) -> (Page<A>, Page<B>) {
        let Self { objects, is_first, is_last } = self;
        let (left, right) = objects.into_iter().map(split).unzip();
        (Page { objects: left, is_first, is_last }, Page { objects: right, is_first, is_last })
    }

    /// Adds this page to the earlier ones of its list. Returns the whole list if this page is its last.
    pub fn add_to(mut self, earlier: &mut Vec<T>) -> Option<Vec<T>> {
        if self.is_first {
            *earlier = self.objects;
        } else {
            earlier.append(&mut self.objects);
        }
        self.is_last.then(|| std::mem::take(earlier))
    }
}
